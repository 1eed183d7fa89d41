"""Sets of host versions, as bits: one for each version that matters, and one for each gap."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from packaging.version import Version

from patchkit._declare import release_of
from patchkit._static.sources import Release

_STRING = re.compile(r"""["'](\d+(?:\.\d+)*)(?:\.?|\.?(?:a|b|rc|dev|post)\d+)["']""")
_TUPLE = re.compile(r"(?:[<>=]=? *\((\d+,[\d, ]*)\))|(?:\((\d+,[\d, ]*)\) *[<>=!])")


class Timeline:
    """Even bits are the gaps, and odd bits the versions between them."""

    def __init__(self, texts: Iterable[str], releases: Sequence[Release]) -> None:
        spelt = {release.version for release in releases}
        for text in texts:
            spelt.update(_STRING.findall(text))
            spelt.update(".".join(re.findall(r"\d+", a + b)) for a, b in _TUPLE.findall(text))
        named = {version for version in map(release_of, sorted(filter(None, spelt))) if version}
        # Where a test such as startswith("0.14") stops holding.
        named |= {_joined(*v.release[:-1], v.release[-1] + 1) for v in sorted(named)}
        self._stops = sorted(named)
        self.samples = [Version("0.0.0.0.0.0.1")]
        for stop in self._stops:
            self.samples += [stop, _joined(*stop.release, 0, 0, 0, 0, 0, 0, 1)]
        self.always = (1 << len(self.samples)) - 1
        self._audited = sorted({release.number for release in releases if release.number})

    def where(self, holds: Callable[[Version], object]) -> int:
        return sum(1 << index for index, sample in enumerate(self.samples) if holds(sample))

    def at(self, release: Release) -> int:
        return self.where(lambda sample: release.number in (None, sample))

    def around(self, release: Release) -> int:
        """The versions that an audited release speaks for: those up to the next one."""

        def speaker(sample: Version) -> Version | None:
            earlier = (number for number in self._audited if number <= sample)
            return max(earlier, default=min(self._audited, default=None))

        return self.where(lambda sample: release.number in (None, speaker(sample)))

    def ranges(self, versions: int) -> Iterator[str]:
        """One for each stretch, since a PEP 440 range cannot say "or"."""
        bits = f"{versions:0{len(self.samples)}b}"[::-1]
        bridged = re.sub(r"(?<=1)0(?=1)", lambda hole: str(hole.start() % 2), bits)
        for run in re.finditer("1+", bridged):
            first, last = run.start(), run.end() - 1
            if first == last and first % 2:
                yield f"=={self._stops[first // 2]}"
                continue
            limits = [f">{'=' * (first % 2)}{self._stops[(first - 1) // 2]}"] if first else []
            limits += [f"!={self._stops[i // 2]}" for i in range(first, last) if bits[i] == "0"]
            if last < len(bits) - 1:
                limits.append(f"<{'=' * (last % 2)}{self._stops[last // 2]}")
            yield ",".join(limits)


def _joined(*numbers: int) -> Version:
    return Version(".".join(map(str, numbers)))
