"""A step's variables, as the script gets to see them."""

from collections.abc import Iterator, Mapping

from gradpool._arrays import Array


class Copies(Mapping[str, Array]):
    """Copies each when it is first asked for, since the parameters may be mapped onto them."""

    def __init__(self, variables: Mapping[str, Array]) -> None:
        self._variables = variables
        self._copies: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._copies:
            self._copies[name] = self._variables[name].copy()
        return self._copies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)
