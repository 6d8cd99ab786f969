# Short names for the CMake presets, with all that they need set up first.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PREFIX ?= /usr/local
VENV := .venv
ORACLE_VENV := .venv-oracles
SYSTEM_VENV := .venv-system

.PHONY: build serve install package test test-oracles test-system lint format clean configure build-tests

build: configure
	cmake --build --preset release

serve: build
	build/stoker serve $(MODEL) $(FLAGS)

install: build
	cmake --install build --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))" --strip

package: build
	@scripts/install_packages.sh package
	rm -f build/stoker_*.deb
	cpack --config build/CPackConfig.cmake

test: build-tests $(VENV)/installed
	ctest --preset release
	$(VENV)/bin/pytest

# The live comparison with transformers, whose wheels are gigabytes.
test-oracles: build-tests $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/pytest tests/oracles

# The packages, the page in a browser, and replicas behind a router and under Ray.
test-system: build $(SYSTEM_VENV)/installed
	scripts/install_packages.sh package
	scripts/install_packages.sh browser
	$(SYSTEM_VENV)/bin/mypy deploy
	$(SYSTEM_VENV)/bin/pytest tests/system

lint: configure $(VENV)/installed
	scripts/install_packages.sh lint
	scripts/lint.sh $(VENV)

format: $(VENV)/installed
	scripts/install_packages.sh lint
	git ls-files '*.h' '*.cpp' '*.cuh' '*.cu' | xargs clang-format-19 -i
	$(VENV)/bin/ruff format

clean:
	rm -rf build

configure:
	@scripts/install_packages.sh build
	cmake --preset release --log-level=WARNING

build-tests: configure
	cmake --build --preset tests

$(VENV)/installed: tests/requirements.txt
$(ORACLE_VENV)/installed: tests/oracles/requirements.txt tests/requirements.txt
$(SYSTEM_VENV)/installed: tests/system/requirements.txt tests/requirements.txt
$(VENV)/installed $(ORACLE_VENV)/installed $(SYSTEM_VENV)/installed:
	scripts/install_packages.sh test
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
