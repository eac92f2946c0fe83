"""Progress bars that stay out of logs, and by default vanish when done."""

from typing import Any


def progress_bar(show: bool | None) -> type[Any]:
    """A `tqdm` class that shows always, never, or (None) on a terminal or in a notebook."""
    from tqdm.auto import tqdm  # Late, as it warns on import in a notebook without widgets.

    class Bar(tqdm):  # A class, as the hub client takes one.
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)  # An option of the hub's own subclass.
            options.setdefault("leave", False)
            options["disable"] = None if show is None else not show
            super().__init__(*arguments, **options)

    return Bar
