"""Print the Python API reference as Markdown, to be saved as docs/reference/api.md.

Fails if a public call has a parameter that its Google-style docstring does not describe.
"""

import inspect
import pkgutil
import re
import sys
from annotationlib import Format
from textwrap import dedent

import vnpipe

RESULT_CLASSES = {  # each class, with its public methods and properties
    "vnpipe.stores.reader:Store": [
        "read",
        "read_timestamps",
        "count_steps",
        "to_pandas",
        "info",
        "select_clips",
        "add_feature",
        "complete_features",
        "digest",
    ],
    "vnpipe.pipeline.extraction.job:Extraction": [],
    "vnpipe.pipeline.extractors.registry:ExtractorSummary": [],
    "vnpipe.pipeline.annotations.importing:AnnotationImport": [],
    "vnpipe.stores.integrity.verification:Verification": [],
    "vnpipe.stores.transfer.added_features.job:AddedFeature": [],
    "vnpipe.stores.transfer.npy.command:NpyExport": [],
    "vnpipe.pipeline.datasets.public_dataset:PublicDataset": [],
    "vnpipe.models.runs:Run": ["metrics"],
    "vnpipe.trainers.experiments.tables:Experiment": [],
    "vnpipe.trainers.experiments.tables:Cell": [],
    "vnpipe.trainers.data.torch_dataset:StoreDataset": [],
    "vnpipe.api.detectors:LoadedDetector": ["score_video", "close"],
    "vnpipe.detection.results:Detection": [],
    "vnpipe.models.alarms.segments:Span": [],
    "vnpipe.detection.results:Interval": [],
    "vnpipe.pipeline.extractors.actions.layout:Region": [],
}
EXTENSION_CLASSES = {
    "FeatureExtractor": ["get_spec", "load_model", "prepare_frame", "get_model_bytes"],
    "FeatureSpec": [],
    "Snippets": [],
    "Segments": [],
}
TABLE_HEADINGS = {
    "Args": "Parameter",
    "Keyword Args": "Keyword",
    "Attributes": "Attribute",
    "Raises": "Exception",
}
HEADER = """# Python API

Generated from the docstrings by `scripts/generate_api_reference.py`. The [guide](../guide.md) has
examples, and [Commands](commands.md) has the defaults and limits."""


def parse_docstring(member):
    """Return the description, and each section's text by its title."""
    description, *parts = re.split(r"^([A-Z][\w ]+):\n", inspect.getdoc(member) or "", flags=re.M)
    return description.strip(), dict(zip(parts[::2], map(dedent, parts[1::2]), strict=True))


def parse_entries(section):
    entries = re.findall(r"^(\S[^:\n]*):(.*(?:\n +.*)*)", section, flags=re.M)
    return {name: " ".join(text.split()) for name, text in entries}


def format_signature(name, function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    documented = parse_entries(parse_docstring(function)[1].get("Args", ""))
    named = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    if undocumented := named - documented.keys():
        sys.exit(f"{name} does not document {', '.join(sorted(undocumented))}")
    return f"```text\n{name}{inspect.Signature(parameters).format(max_width=80)}\n```"


def format_member(heading, name, member):
    """Yield the Markdown blocks for one function, property or class."""
    description, sections = parse_docstring(member)
    yield f"{heading} `{name}`"
    if inspect.isfunction(member):
        yield format_signature(name, member)
    yield description
    for title, section in sections.items():
        if title in TABLE_HEADINGS:
            entries = parse_entries(section).items()
            rows = (f"| `{key}` | {text.replace('|', r'\|')} |" for key, text in entries)
            yield "\n".join([f"| {TABLE_HEADINGS[title]} | Description |", "|---|---|", *rows])
        else:
            yield f"**{title}:** {section.strip()}"


def format_class(title, public_class, attribute_names):
    yield from format_member("###", title, public_class)
    for name in attribute_names:
        member = getattr(public_class, name)
        yield from format_member("####", f"{public_class.__name__}.{name}", member)


def format_reference():
    members = {name: getattr(vnpipe, name) for name in vnpipe.__all__}
    yield HEADER
    yield "## Calls"
    for name, member in members.items():
        if inspect.isfunction(member):
            yield from format_member("###", f"vnpipe.{name}", member)
    yield "## Results"
    for path, attribute_names in RESULT_CLASSES.items():
        result_class = pkgutil.resolve_name(path)
        yield from format_class(result_class.__name__, result_class, attribute_names)
    yield "## Extractors"
    for name, attribute_names in EXTENSION_CLASSES.items():
        yield from format_class(f"vnpipe.{name}", members[name], attribute_names)
    yield "## Exceptions"
    for name, member in members.items():
        if inspect.isclass(member) and issubclass(member, Exception):
            yield from format_member("###", f"vnpipe.{name}", member)


print("\n\n".join(format_reference()))
