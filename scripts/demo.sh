# shellcheck shell=bash
# ./run demo [text]

case ${1:-} in
  "") dataset=dataset-fashion-mnist program=fashion_mnist_demo ;;
  text) dataset=wordnet-base program=text_demo ;;
  *)
    echo "./run demo: unknown demo '$1'; there is the default one, and 'text'" >&2
    exit 2
    ;;
esac

install_packages "${BUILD_PACKAGES[@]}" "$dataset"
build "$program"
exec "build/bin/$program"
