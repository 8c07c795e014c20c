"""The commands that create, inspect and verify stores."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

import vnpipe
from vnpipe.cli.common import (
    PARTIAL_FAILURE_STATUS,
    AddressOption,
    ClusterFlag,
    DatasetOption,
    DeviceOption,
    JsonFlag,
    StoreArgument,
    create_argument,
    create_flag,
    create_option,
    print_and_exit,
)
from vnpipe.reports.text.stores import (
    format_datasets,
    format_extraction,
    format_extractors,
    format_store_info,
    format_verification,
)
from vnpipe.stores.catalog.recipe_choices import Fit, FlowMethod, parse_frame_count

app = typer.Typer()


@app.command("extract")
def extract_features(
    source: Annotated[
        Path | None,
        create_argument(
            "SOURCE", "A directory of videos, a manifest or one video.  [default: data/<dataset>]"
        ),
    ] = None,
    dataset: DatasetOption = None,
    out: Annotated[
        str | None,
        create_option(
            "STORE",
            "The store to write: a .zarr, .zarr.zip or .h5 path, or an s3:// URL.",
            "features/<source>.zarr",
        ),
    ] = None,
    features: Annotated[
        str | None,
        create_option(
            "A,B",
            "Names from `vnpipe features`, encoders as owner/model, or pkg.module:name.",
            "flow,pseudo_flow,envelope,keyframes",
        ),
    ] = None,
    frames: Annotated[
        str | None,
        create_option(
            "N|all", "Pad or trim every clip to N frames, or keep all.", "the mean frame count"
        ),
    ] = None,
    snippet_frames: Annotated[
        int | None, create_option("N", "The number of frames for each step of an encoder.", "16")
    ] = None,
    size: Annotated[
        int | None, create_option("PIXELS", "The height and width of the stored frames.", "224")
    ] = None,
    fit: Annotated[
        Fit | None,
        create_option(None, "Which frames to keep of a clip longer than --frames.", "head"),
    ] = None,
    fps: Annotated[
        float | None,
        create_option("RATE", "The maximum frame rate. Frames of faster videos are dropped."),
    ] = None,
    flow: Annotated[
        FlowMethod | None, create_option(None, "The optical flow method.", "farneback")
    ] = None,
    violent: Annotated[
        list[str] | None,
        create_option(
            "NAME",
            "A directory name or manifest label that means violent. Other names then mean "
            "non-violent, unless the source has known class names such as normal/. Repeatable.",
        ),
    ] = None,
    window: Annotated[
        float | None,
        create_option(
            "SECONDS", "Cut annotated long videos into labeled windows of this duration."
        ),
    ] = None,
    source_fps: Annotated[
        float | None, create_option("RATE", "The frame rate of videos that have none.", "25")
    ] = None,
    overwrite: Annotated[
        bool,
        create_flag(
            "--overwrite", "Allow different videos to replace stored clips with the same ids."
        ),
    ] = False,
    prune: Annotated[
        bool, create_flag("--prune", "Remove the stored clips that the source no longer has.")
    ] = False,
    device: DeviceOption = None,
    workers: Annotated[
        int | None,
        create_option("N", "The number of clips to process in parallel.", "one for each core"),
    ] = None,
    cluster: ClusterFlag = False,
    address: AddressOption = None,
    time_limit: Annotated[
        float | None,
        create_option("SECONDS", "The timeout for one clip.", "7200, or more for long clips"),
    ] = None,
    space_check: Annotated[
        bool, create_option(None, "Fail if the estimated store size exceeds the free disk space.")
    ] = True,
) -> None:
    """Extract features from videos into a store. Run it again to resume, update or repair it."""
    result = vnpipe.extract(
        source,
        dataset=dataset,
        out=out,
        features=features,
        frames=None if frames is None else parse_frame_count(frames),
        snippet_frames=snippet_frames,
        size=size,
        fit=fit,
        fps=fps,
        flow=flow,
        violent=violent or (),
        window=window,
        source_fps=source_fps,
        overwrite=overwrite,
        prune=prune,
        device=device,
        workers=workers,
        cluster=cluster,
        address=address,
        time_limit=time_limit,
        space_check=space_check,
    )
    status = PARTIAL_FAILURE_STATUS if result.failures else 0
    print_and_exit(format_extraction(result), 1 if result.all_failed else status)


@app.command("features")
def list_features() -> None:
    """List the features that extract can compute."""
    print_and_exit(format_extractors(vnpipe.list_extractors()))


@app.command("datasets")
def list_datasets() -> None:
    """List the public datasets, with their layouts and licenses."""
    print_and_exit(format_datasets(vnpipe.datasets()))


@app.command("info")
def show_store_info(store: StoreArgument, as_json: JsonFlag = False) -> None:
    """Show a store's counts, recipe, arrays and failed clips."""
    info = vnpipe.open_store(store).info()
    print_and_exit(json.dumps(info, indent=2) if as_json else format_store_info(store, info))


@app.command("verify")
def verify_store(
    store: StoreArgument,
    edits: Annotated[
        Literal["keep", "discard"] | None,
        create_option(
            None,
            "What to do with labels, groups or splits edited with zarr or h5py.",
            "report them",
        ),
    ] = None,
) -> None:
    """Check every file of a store, and list the damaged clips."""
    result = vnpipe.verify(store, edits=edits)
    print_and_exit(format_verification(store, result), 0 if result.ok else 1)


@app.command("preview")
def write_preview_page(
    store: StoreArgument,
    out: Annotated[
        Path | None, create_option("PAGE", "The HTML file to write.", "<store>.html")
    ] = None,
    clip: Annotated[
        list[str] | None, create_option("ID", "The id of a clip to show. Repeatable.", "a sample")
    ] = None,
) -> None:
    """Write an HTML page that animates a store's features."""
    print_and_exit(str(vnpipe.preview(store, out=out, clips=clip or ())))
