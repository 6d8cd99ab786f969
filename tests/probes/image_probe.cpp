// Decodes the image on standard input, resizes it if asked to, and writes it out as a PPM file.
//
//   image_probe [WIDTH HEIGHT bilinear|bicubic|lanczos]

#include <iostream>
#include <iterator>
#include <map>
#include <string>

#include "base/error.h"
#include "image/decode.h"
#include "image/resize.h"

int main(int argc, char** argv) try {
  using namespace stoker;
  const std::string file(std::istreambuf_iterator<char>(std::cin), {});
  RgbImage image = decode_image(file);
  STOKER_CHECK(image.size == read_image_header(file).size);
  if (argc == 4) {
    const std::map<std::string, ResizeFilter> filters{{"bilinear", ResizeFilter::kBilinear},
                                                      {"bicubic", ResizeFilter::kBicubic},
                                                      {"lanczos", ResizeFilter::kLanczos}};
    image = resize(std::move(image), {std::stoi(argv[1]), std::stoi(argv[2])}, filters.at(argv[3]));
  }
  std::cout << "P6\n" << image.size.width << ' ' << image.size.height << "\n255\n";
  std::cout.write(reinterpret_cast<const char*>(image.bytes.data()), std::ssize(image.bytes));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
