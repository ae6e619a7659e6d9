# shellcheck shell=bash
# ./run generate: writes the part of the Python package that comes from the descriptions in spec/.

install_packages "${BUILD_PACKAGES[@]}"
# shellcheck source=scripts/python.sh
source scripts/python.sh
install_python_environment
build python_package

# The generator imports the package, so the old file must last until it has finished.
generated=$("$VENV/bin/python" scripts/generate_python.py)
echo "$generated" >python/gradpool/_described.py
