"""Read every file of a directory under a memory cap, and print each outcome as JSON."""

import hashlib
import json
import resource
import sys
from pathlib import Path

from flickerlab.errors import InputError
from flickerlab.video.read import open_clip

HEADROOM_BYTES = 1 << 30


def read_outcome(path):
    digest, frames = hashlib.sha256(), 0
    try:
        clip = open_clip(path)
        for frame in clip.iter_frames():
            digest.update(frame.read_rgb())
            frames += 1
    except InputError as error:
        return {"refusal": str(error)}
    return {"frames": frames, "digest": digest.hexdigest(), "notes": clip.info.notes}


def get_memory_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


if __name__ == "__main__":
    cap = get_memory_bytes("VmData") + HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    before = get_memory_bytes("VmHWM")
    outcomes = {path.name: read_outcome(path) for path in sorted(Path(sys.argv[1]).iterdir())}
    json.dump({"outcomes": outcomes, "growth_bytes": get_memory_bytes("VmHWM") - before}, sys.stdout)
