#pragma once

#include <concepts>
#include <type_traits>

namespace stoker {

template <std::integral T>
constexpr T divide_up(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <std::integral T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return divide_up(value, multiple) * multiple;
}

template <std::unsigned_integral T>
constexpr T saturating_subtract(T value, std::type_identity_t<T> taken) {
  return value > taken ? value - taken : 0;
}

}  // namespace stoker
