# shellcheck shell=bash
# ./run demo [text|local]

case ${1:-} in
  "") dataset=dataset-fashion-mnist program=fashion_mnist_demo ;;
  text) dataset=wordnet-base program=text_demo ;;
  local)
    install_packages "${BUILD_PACKAGES[@]}" wordnet-base
    # shellcheck source=scripts/python.sh
    source scripts/python.sh
    install_python_environment
    build gradpool python_package
    exec "$VENV/bin/python" examples/python/local_steps.py --chart build/loss.svg "${@:2}"
    ;;
  *)
    echo "./run demo: unknown demo '$1'; there is the default one, 'text' and 'local'" >&2
    exit 2
    ;;
esac

install_packages "${BUILD_PACKAGES[@]}" "$dataset"
build "$program"
exec "build/bin/$program"
