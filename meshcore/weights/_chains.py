"""Which earlier pulls of one version a new one reads from.

- A pull is sent only to earlier ones, so relays never wait in a cycle.
- Of those with one layout it is sent to the least read, so replicas form a chain.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable

from meshcore.weights._layouts import Layout
from meshcore.weights._messages import RELAYS_KEPT, Address

_MOST_RELAYS = 32  # that one pull is told of


class Pull:
    def __init__(self, id: int, address: Address, author: Hashable, layout: Layout) -> None:
        self.id = id  # in its own process
        self.address = address
        self.author = author
        self.layout = layout

    def link_to(self, reader: "Pull") -> Hashable:
        """What all who read as `reader` would have to share: a process, or a host's network."""
        is_near = reader.address.host == self.address.host
        return (self.address.node if is_near else self.address.host), self.layout.digest


class Chains:
    def __init__(self) -> None:
        self._relays: dict[str, list[Pull]] = {}  # by node
        self._links: dict[Pull, Hashable] = {}  # by which each reads from its own layout
        self._readers = Counter[Hashable]()  # of each link

    def join(self, pull: Pull) -> list[Pull]:
        """Its relays, the best first: for each layout, one on its host and one on another."""
        best: dict[tuple[bool, bool, bytes], Pull] = {}
        readers, node = self._readers, pull.address.node
        for other in itertools.chain.from_iterable(self._relays.values()):
            is_far, digest = other.address.host != pull.address.host, other.layout.digest
            key = is_far, digest != pull.layout.digest, digest
            if key not in best or readers[other.link_to(pull)] < readers[best[key].link_to(pull)]:
                best[key] = other
        relays = [best[key] for key in sorted(best)][:_MOST_RELAYS]
        if alike := [each for each in relays if each.layout.digest == pull.layout.digest]:
            self._links[pull] = alike[0].link_to(pull)
            readers[self._links[pull]] += 1
        self._relays[node] = [*self._relays.get(node, []), pull][-RELAYS_KEPT:]
        return relays

    def finish(self, pull: Pull) -> None:
        """It reads no more, and serves on."""
        if pull in self._links:
            self._readers[self._links.pop(pull)] -= 1

    def drop(self, node: str, which: Callable[[Pull], bool] = lambda pull: True) -> None:
        """These of a node's pulls serve no more."""
        if rest := [each for each in self._relays.get(node, []) if not which(each)]:
            self._relays[node] = rest
        else:
            self._relays.pop(node, None)
