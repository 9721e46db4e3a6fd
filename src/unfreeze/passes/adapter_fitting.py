"""Finds the layers that stored adapters belong to, though exporters name and merge layers in their own ways."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze._util.text import listed
from unfreeze.passes.lora import Adapter, Site

_MERGED = re.compile(r"(.*\.)([qkv])_proj")


def _parts(name: str) -> list[str]:
    return name.replace("self_attn", "attn").split(".")


def _site_of(name: str, sites: Sequence[Site]) -> Site | None:
    """The only one of that name, or whose name lacks or adds a prefix."""
    own = _parts(name)
    exact = [site for site in sites if _parts(site.name) == own]
    found = exact or [site for site in sites if all(map(str.__eq__, reversed(_parts(site.name)), reversed(own)))]
    return found[0] if len(found) == 1 else None


def _side_by_side(parts: Mapping[str, Adapter], site: Site) -> Adapter | None:
    """One adapter for a layer that gives queries, keys and values together. Keys and values are equally wide."""
    widths, total = {key: part.second.shape[1] for key, part in parts.items()}, site.shape[1]
    shared = widths.get("k") or widths.get("v") or (total - widths["q"]) // 2
    starts = {"q": 0, "k": total - 2 * shared, "v": total - shared}
    if any(width != (starts["k"] if key == "q" else shared) for key, width in widths.items()) or starts["k"] < 0:
        return None
    if any(len(part.first) != site.shape[0] for part in parts.values()):
        return None
    seconds = [
        np.pad(part.second * part.scale, ((0, 0), (starts[key], total - starts[key] - widths[key])))
        for key, part in parts.items()
    ]
    return Adapter(np.hstack([part.first for part in parts.values()]), np.vstack(seconds), 1.0)


def fitted(adapters: Mapping[str, Adapter], sites: Sequence[Site]) -> dict[Site, Adapter]:
    found, merged, missing, misfits = {}, dict[Site, dict[str, Adapter]](), [], []
    for name, adapter in adapters.items():
        shape = (len(adapter.first), adapter.second.shape[1])
        if (site := _site_of(name, sites)) is not None:
            found[site] = adapter
            misfits += [f"{name!r} is {shape} in the adapter and {site.shape} in the model"] * (shape != site.shape)
        elif (part := _MERGED.fullmatch(name)) and (site := _site_of(f"{part[1]}qkv_proj", sites)):
            merged.setdefault(site, {})[part[2]] = adapter
        else:
            missing.append(name)
    for site, parts in merged.items():
        if (joined := _side_by_side(parts, site)) is None:
            misfits.append(f"its queries, keys and values do not add up to the {site.shape} of {site.name!r}")
        else:
            found[site] = joined
    causes = [*misfits[:3], *[f"so are {len(misfits) - 3} more"] * (len(misfits) > 3)]
    if missing:
        causes.append(f"the model has no layer {listed(missing, 3)}, but {listed((site.name for site in sites), 3)}")
    if causes or not found:
        raise GraphError(
            f"the adapter does not fit: {'; '.join(causes) or 'it is empty'}. Use the model that it is for"
        )
    return found
