"""`doctor`."""

from typing import TYPE_CHECKING

from crossreel.api.paths import Name
from crossreel.cluster import environment

if TYPE_CHECKING:
    from crossreel.cluster.doctor import Check


def doctor(*, storage: Name | None = None) -> "list[Check]":
    """Check versions, devices and kernels; on a cluster, also storage and a collective.

    Args:
        storage: A folder or URL that every node should share.
    """
    from crossreel.cluster.doctor import examine

    return examine(environment.output_location(storage) if storage else None)
