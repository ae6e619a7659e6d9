import pytest

from containers import build_image, debian_base, gather, removing_image, require_engine


@pytest.fixture(scope="session")
def engine():
    require_engine()


@pytest.fixture(scope="session")
def context(tmp_path_factory):
    return tmp_path_factory.mktemp("context")


@pytest.fixture(scope="session")
def base(engine, context):
    with debian_base(gather(context / "daemon", "gradpool", "one_hot")) as name:
        yield name


@pytest.fixture(scope="session")
def image(base, context):
    """The daemon's image from this build's programs, with one_hot beside gradpool."""
    arguments = [f"--build-arg=BASE={base}", "--build-arg=BINARIES=context"]
    with removing_image() as name:
        build_image(name, context, "--target=daemon", *arguments)
        yield name
