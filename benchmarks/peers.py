"""Baseline metrics of a clip against its reference, negated where needed so that higher is worse."""

import pycvvdp
import torch

import flickerlab
from benchmarks import baselines


def compute_baseline_scores(output, reference):
    cvvdp = pycvvdp.cvvdp(display_name="standard_fhd", heatmap="raw", quiet=True)
    with torch.no_grad():
        quality, details = cvvdp.predict(output, reference, dim_order="FHWC", frames_per_second=25)
    wlpips = flickerlab.measure(output, reference, metrics="wlpips", exhaustive=True).metrics["wlpips"]
    return {
        "mean wLPIPS": wlpips.value,
        "VMAF minimum": -baselines.run_libvmaf(*map(baselines.to_av_frames, (output, reference)))["pooled_metrics"][
            "vmaf"
        ]["min"],
        "ColorVideoVDP score": -float(quality),
        "ColorVideoVDP heat map maximum": float(details["heatmap"].max()),
    }
