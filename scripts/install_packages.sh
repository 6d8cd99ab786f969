#!/bin/sh
# Installs those Debian or Ubuntu packages of one group that are missing. With --advise, only says how to.
set -eu

case "${1:-}" in
  build)
    packages="ca-certificates ccache cmake g++ ninja-build pkg-config libcli11-dev libcurl4-openssl-dev
      libedit-dev libfmt-dev libgmock-dev libgtest-dev libpcre2-dev libspdlog-dev libssl-dev libtomlplusplus-dev
      libutf8proc-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
      libspng-dev libturbojpeg0-dev libwebp-dev libjs-marked node-dompurify"
    # Debian 12's default Boost is 1.74, which is too old.
    if grep -qs bookworm /etc/os-release; then boost=libboost1.81-dev; else boost=libboost-dev; fi
    packages="$packages $boost"
    ;;
  package) packages="dpkg-dev file" ;;
  browser)
    # Ubuntu has Chromium only as a snap.
    if grep -qsx ID=debian /etc/os-release; then packages=chromium; else packages=; fi
    ;;
  test) packages="fish python3 python3-venv zsh" ;;
  sanitize) packages="clang-19 libclang-rt-19-dev lld llvm-19" ;;
  lint) packages="clang-format-19 clang-tidy-19 git" ;;
  *) echo "usage: $0 build|package|browser|test|sanitize|lint [--advise]" >&2; exit 2 ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "This system has no apt-get. Stoker needs its equivalents of these Debian packages:" $packages >&2
  exit 0
fi

missing=
for package in $packages; do
  dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" -eq 0 ]; then sudo=; else sudo=sudo; fi
if [ "${2:-}" = --advise ]; then
  printf '\nSystem packages are missing. Install them, and try again:\n\n    ' >&2
  echo $sudo apt-get update '&&' $sudo apt-get install $missing >&2
  exit 0
fi

echo "Installing:$missing"
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $missing
