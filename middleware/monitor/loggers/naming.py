"""The name that a run has in a tracking service."""

from pathlib import Path


def remote_name(run_dir: Path) -> str:
    """Its folder's path from here, since the runs of a comparison have folders of one name, such as seed-0."""
    here = Path.cwd().resolve()
    parts = run_dir.relative_to(here).parts if run_dir.is_relative_to(here) else run_dir.parts[1:][-3:]
    return "/".join(parts).removeprefix("runs/") or run_dir.name
