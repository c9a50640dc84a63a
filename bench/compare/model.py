"""The checkpoint that both engines serve."""

import hashlib
import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import MODELS, Failed, Json, checkpoint, say

CONTEXT = 16384


@dataclass(frozen=True)
class Model:
    name: str
    config: Json
    weights: Path | None  # the folder, if it has any

    def context(self) -> int:
        config = self.config.get("text_config", self.config)
        limit = config.get("max_position_embeddings") or config.get("n_positions")
        return min(CONTEXT, int(limit or CONTEXT))


def find(word: str) -> Model:
    """A folder, a config file, or a name in bench/models/."""
    path = (Path(word) if Path(word).exists() else MODELS / word).absolute()
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        known = ", ".join(sorted(folder.name for folder in MODELS.iterdir()))
        raise Failed(f"{word} is no config file, no folder with a config.json, and none of {known}")
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise Failed(f"{file} is not JSON: {error}") from error
    if not isinstance(config, dict) or "architectures" not in config:
        raise Failed(f"{file} is not a model's config: it names no architectures")
    name = file.parent.resolve().name if file.name == "config.json" else file.stem
    return Model(name, config, path if any(path.glob("*.safetensors")) else None)


def prepare(model: Model, scratch: Path, dummy: bool) -> Path:
    """Made-up weights stay in `scratch` for the next run."""
    if model.weights:
        return model.weights
    text = json.dumps(model.config)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    folder = scratch / f"{'config' if dummy else 'checkpoint'}-{digest}"
    if folder.exists():
        return folder
    scratch.mkdir(parents=True, exist_ok=True)
    draft, start = Path(tempfile.mkdtemp(dir=scratch)), time.monotonic()
    try:
        if dummy:
            (draft / "config.json").write_text(text, encoding="utf-8")
        else:
            size = checkpoint.write(model.config, draft)
            say(f"wrote {size / 1e9:.2f} GB to {folder} in {time.monotonic() - start:.1f} s")
        return draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
