import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flickerlab
from flickerlab.api.limits import load_limits
from flickerlab.errors import UsageError
from flickerlab.gate.limits_file import LimitsFile
from flickerlab.metrics.registry import METRICS
from footage import add_noise, get_failures, make_scene, save_clip

PROTOCOL = {
    "anchor": "reference",
    "crop_border": 0,
    "flow": {"name": "dis", "patches": [8, 16]},
    "lpips": {"weights": "ab12"},
    "metrics": {"wlpips_added": 1},
}


@pytest.fixture
def write_limits(tmp_path):
    def write_file(text):
        (tmp_path / "limits.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "limits.toml"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "[limits]\nwlpips_added = 0.03\ndrift = 2\n",
        "\ufeff# Ours\r\n\r\n[Limits]\r\n\tWLPIPS_Added=3e-2  # tight\r\nDrift = 2.0",
        "[limits]\rwlpips_added = 0.03\rdrift = 2\r",
        "schema = 1\nlimits = {drift = 2, 'wlpips_added' = 0.03}\n[noise_floor]\n",
    ],
)
def test_loads_toml_formatting_variants(write_limits, text):
    assert load_limits(write_limits(text)) == LimitsFile({"wlpips_added": 0.03, "drift": 2.0})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sets no limit"),
        ("[limits]\n# wlpips_added = 0.03", "sets no limit"),
        ("[limit]\nwlpips_added = 0.03", "Did you mean limits"),
        ("[limits]\ndrift = 1\n[noise-floor]\ndrift = 1", "Did you mean noise_floor"),
        ("wlpips_added = 0.03", "outside any table"),
        ("limits = 0.03", "outside any table"),
        ("shema = 1\n[limits]\ndrift = 1", "Did you mean schema"),
        ("[limits]\nwlpips_aded = 0.03", "Did you mean wlpips_added"),
        ("[noise_floor]\nwlpips_aded = 0.03", "Did you mean wlpips_added"),
        ("[limits]\ndrift = 1\n[protocol]\nanchr = 'source'", "Did you mean anchor"),
        ("[limits]\ndrift = 1\n[protocol.metrics]\ndrif = 1", "Did you mean drift"),
        ("[limits]\ndrift = 1\n[protocol]\nmetrics = 1", "must be a table"),
        ("[limits]\ndrift = 1\nDrift = 2", "same key"),
        ("[limits]\ndrift = 1\n[LIMITS]\nseam = 2", "same key"),
        ("[limits]\ndrift = 1\ndrift = 2\n", "line 3"),
        ("[limits]\ndrift = 1,5\n", "line 2"),
        ("[limits]\nlpips@vgg = 0.3", '"lpips@vgg" = 0.3'),
        *((f"[limits]\ndrift = {value}", "finite number") for value in ("nan", "-inf", "1e999", "true", "'1'", "[1]")),
        ("[limits]\ndrift = " + "9" * 400, "finite number"),
        ("[noise_floor]\ndrift = -1", "must be non-negative, got -1"),
        ("schema = 2\n[future]\nx = 1", "Upgrade flickerlab"),
        ("schema = true\n[limits]\ndrift = 1", "reads schema 1"),
        ("[limits]\ndrift = 1".encode("utf-16"), "not UTF-8"),
        pytest.param("#" * 200_000, "too large", id="large"),
    ],
)
def test_invalid_file_error_names_cause_and_path(write_limits, text, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        load_limits(write_limits(text))
    assert "limits.toml" in str(raised.value)


NUMBERS = st.dictionaries(st.sampled_from(list(METRICS)), st.floats(0, allow_infinity=False), min_size=1, max_size=4)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(NUMBERS, NUMBERS)
def test_save_round_trips_and_is_order_independent(tmp_path_factory, limits, floors):
    directory = tmp_path_factory.mktemp("saved")
    file = LimitsFile(limits, floors, PROTOCOL)
    file.save(directory / "one")
    LimitsFile(*(dict(reversed(table.items())) for table in (limits, floors, PROTOCOL))).save(directory / "other")
    assert load_limits(directory / "one") == file
    assert (directory / "one").read_bytes() == (directory / "other").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"anchor": None}, 'anchor is "reference" in the file and "none" here'),
        ({"crop_border": 4}, "crop_border is 0 in the file and 4 here"),
        ({"flow": {"name": "raft", "updates": 24}}, r': flow.name is "dis" in the file and "raft" here\.'),
        ({"flow": {**PROTOCOL["flow"], "scale": 1}}, "flow.scale is absent in the file and 1 here"),
        ({"lpips": {"weights": "cd34"}}, "lpips.weights"),
        ({"metrics": {"wlpips_added": 2}}, "the version of wlpips_added is 1 in the file and 2 here"),
    ],
)
def test_protocol_mismatch_raises(change, message):
    with pytest.raises(UsageError, match=message):
        LimitsFile({"wlpips_added": 0.03}, {}, PROTOCOL).require_protocol(PROTOCOL | change)


def test_check_reads_limits_file_and_limit_flag_overrides_it(write_limits, tmp_path, command):
    reference = make_scene(9)
    clips = (
        save_clip(tmp_path / "out.mkv", add_noise(reference, 0.004)),
        "--reference",
        save_clip(tmp_path / "gt.mkv", reference),
    )
    path = write_limits("[limits]\nwlpips_added = -1\ndrift = 3\n[protocol]\nanchor = 'Reference'")
    assert list(get_failures(flickerlab.check(clips[0], clips[2], limits=str(path)))) == ["wlpips_added"]

    status, stdout, _ = command("check", *clips, "--limits", path, "--limit", "WLPIPS_ADDED=0.04", "--json", "-")
    effective_limits = {check["name"]: check["limit"] for check in json.loads(stdout)["checks"]}
    assert (status, effective_limits["wlpips_added"], effective_limits["drift"], effective_limits["seam"]) == (
        0,
        0.04,
        3,
        1,
    )


def test_check_validates_limits_before_decoding(write_limits, tmp_path, command, monkeypatch):
    clip = save_clip(tmp_path / "clip.mkv", make_scene(3))
    monkeypatch.setattr("flickerlab.pipeline.run.align_inputs", lambda *_: pytest.fail("the clips were decoded"))
    path = write_limits(text := "[limits]\nwlpips_added = 0.03\n[protocol]\nanchor = 'reference'\ncrop_border = 4")
    (tmp_path / "summary.md").write_text(text)
    for arguments, cause in (
        (("--source", clip, "--limits", path), "anchor is"),
        (("--reference", clip, "--limits", path), "crop_border is"),
        (("--reference", clip, "--limits", path, "--json", path), "write over"),
        (("--reference", clip, "--limits", tmp_path / "summary.md", "--report", tmp_path), "write over"),
        (("--reference", clip, "--limits", path, "--limits", path), "once"),
        (("--reference", clip, "--limits", tmp_path / "none.toml"), "Cannot read"),
    ):
        status, _, error = command("check", clip, *arguments)
        assert (status, cause in error) == (2, True), error
    assert path.read_text() == (tmp_path / "summary.md").read_text() == text
