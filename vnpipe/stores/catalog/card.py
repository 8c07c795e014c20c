"""The data card: a README inside each store that describes it to its recipient."""

import xxhash

from vnpipe.console import escape_line
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.standard import FLOW_UNITS_PER_PIXEL, STANDARD_FEATURES

CARD_KEY = "README.md"

# Existing cards end in this text, so changing it would make them count as edited.
_CHECKSUM_PREFIX = b"\n<!-- vnpipe updates this page until it is edited: "
_CARD_TEMPLATE = """\
# {origin.dataset}: a vnpipe feature store

- Clips with features: {readable_count:,} of {clip_count:,} ({labels})
- Recipe: {catalog.recipe}
- Content digest: {digest}
- Credit: {credit}
- Licence: {licence}
- Made with: {versions}

Stores with the same digest contain the same clips, labels and values, in any format.
`vnpipe verify` checks every value, and prints the digest.

## Arrays

{arrays}

`clip_id`, `label` (1 violent, 0 non-violent, -1 unknown), `length` and `status` have one value
per clip.
Flow in pixels is the stored value / {units}.

## Without vnpipe

    root = zarr.open_group("store.zarr", mode="r")
    root = zarr.open_group(zarr.storage.ZipStore("store.zarr.zip", mode="r"), mode="r")
    root = h5py.File("store.h5")
    first_clip = root["{catalog.features[0]}"][{first_clip}]

A clip has a feature if its `<feature>_digest` is not empty, and every feature if its `status` is 1.
These libraries read other rows, and missing chunks, as zeros or NaN.
{omitted}{warnings}"""


def render_card(catalog: Catalog, digest: str) -> str:
    """Return the card's Markdown text, which ends in a checksum of itself."""
    clip_count, labels = len(catalog.clips), catalog.count_labels()
    first_feature = catalog.features[0]
    steps = f', :root["{first_feature}_steps"][0]' if catalog.is_variable(first_feature) else ""
    warnings = "".join(f"\n{line}\n" for line in list_sharing_warnings(catalog))
    omitted = "".join(f"- {escape_line(': '.join(item))}\n" for item in catalog.omitted.items())
    text = _CARD_TEMPLATE.format(
        catalog=catalog,
        origin=catalog.origin,
        readable_count=sum(labels.values()),
        clip_count=clip_count,
        labels=", ".join(f"{count:,} {name.replace('_', '-')}" for name, count in labels.items()),
        digest=digest,
        credit=catalog.origin.credit or "none recorded",
        licence=catalog.origin.licence or "none recorded",
        versions=", ".join(map(" ".join, catalog.versions.items())),
        arrays="\n".join(_describe_array(catalog, name) for name in catalog.features),
        first_clip=f"0{steps}",
        units=FLOW_UNITS_PER_PIXEL,
        warnings=warnings and f"\n## Before you share it\n{warnings}",
        omitted=omitted and f"\n## Failed clips omitted from this copy\n\n{omitted}",
    )
    return _append_checksum(text.encode(errors="backslashreplace")).decode()


def _describe_array(catalog: Catalog, name: str) -> str:
    spec, shape = catalog.specs[name], (len(catalog.clips), *catalog.get_array_layout(name).shape)
    line = f"- `{name}`: {spec.dtype} {shape}, by clip, {', '.join(spec.dimension_names)}"
    if catalog.is_variable(name):
        line += f". `{name}_steps` has each clip's step count"
    if name not in STANDARD_FEATURES:
        provenance = spec.provenance
        settings = (f"{key}={value}" for key, value in provenance.config.items())
        details = provenance.extractor or "add_feature", *settings, provenance.revision
        line += f". From {escape_line(' '.join(details).strip())}"
    return line


def is_card_edited(data: bytes, catalog: Catalog) -> bool:
    """Return whether the README `data` differs from what vnpipe wrote, ignoring line endings."""
    data = data.replace(b"\r\n", b"\n")
    # Releases up to 0.2.0 kept the checksum in the catalog.
    is_recorded = xxhash.xxh3_128_hexdigest(data) == (catalog.tables or {}).get(CARD_KEY)
    return not is_recorded and data != _append_checksum(data.rpartition(_CHECKSUM_PREFIX)[0])


def _append_checksum(text: bytes) -> bytes:
    return b"%b%b%b -->\n" % (text, _CHECKSUM_PREFIX, xxhash.xxh32_hexdigest(text).encode())


def list_sharing_warnings(catalog: Catalog) -> list[str]:
    """Return the privacy and licence warnings that apply to sharing this store."""
    lines = []
    if image_features := [name for name, spec in catalog.specs.items() if spec.shows_people]:
        lines.append(
            f"This store contains video frames ({', '.join(image_features)}), so it is as "
            "sensitive as the videos. `vnpipe copy --features flow,envelope` omits them."
        )
    if catalog.origin.forbids_sharing:
        lines.append(f"The licence of {catalog.origin.dataset} forbids redistribution.")
    return lines
