"""The part of a study's jobs that one of several machines executes."""

from typing import NamedTuple, Self

from robustseg.errors import UserError, format_argument


class Shard(NamedTuple):
    """Selects `jobs[offset::shard_count]`."""

    offset: int = 0
    shard_count: int = 1

    @classmethod
    def from_string(cls, text: str | None) -> Self:
        """Return the shard that `text` gives as "i/n", or the only shard if `text` is None.

        "n/n" equals "0/n", so the indices of a job array may start at 0 or at 1.
        """
        number, _, count = (text or "1/1").partition("/")
        if not (number.isdecimal() and count.isdecimal() and 0 < int(count) >= int(number)):
            raise UserError(
                f"{format_argument('shard')} must be i/n with 0 <= i <= n and n >= 1, such as 2/8; "
                f"got '{text}'."
            )
        return cls((int(number) - 1) % int(count), int(count))
