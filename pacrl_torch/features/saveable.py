"""Objects that a file can rebuild without pickle."""

from typing import Any, ClassVar


class Saveable:
    """A subclass names itself, as in ``class A(Saveable, name="a")``, and defines `arguments`.

    Only a class that has a name of its own is ever built from a file.
    """

    named: ClassVar[dict[str, type["Saveable"]]] = {}

    def __init_subclass__(cls, *, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            Saveable.named[name] = cls

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments that rebuild this object: tensors, JSON values or other saveables."""
        raise NotImplementedError
