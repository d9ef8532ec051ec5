"""LPIPS v0.1 between output and reference (Zhang et al., 2018): the mean over all frames."""

from flickerlab.features.batch import AlignedFrame
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_frames
from flickerlab.features.frame_view import read_tensor
from flickerlab.features.lpips import compute_alex_distance, compute_lpips_terms
from flickerlab.metrics.base import FeatureSource, Metric, Pool, make_mean_pool
from flickerlab.networks.vgg import LAYER_NAMES
from flickerlab.ops.image import get_bounds
from flickerlab.results.result import Measurement

LAYER_TERMS = {"value": (len(LAYER_NAMES),)}


def make_layer_pool(extractor: FeatureExtractor) -> Pool:
    def pool_layers(source: FeatureSource) -> Measurement:
        if not (table := source.get_table(extractor)):
            return Measurement(value=None)
        terms = table["value"].mean(axis=0).tolist()
        return Measurement(value=sum(terms), layers=dict(zip(LAYER_NAMES, terms, strict=True)))

    return pool_layers


def _compute_vgg(frame: AlignedFrame) -> list[float]:
    return compute_lpips_terms(frame.models.lpips(), *map(read_tensor, frame.compared))


def _compute_alex(frame: AlignedFrame) -> float:
    return compute_alex_distance(frame.models.alex(), *frame.compared, get_bounds(frame.compared[0]))


_VGG = FeatureExtractor("lpips", map_frames(_compute_vgg), LAYER_TERMS, "frame", runs_on_host=True)
_ALEX = FeatureExtractor("lpips@alex", map_frames(_compute_alex), SCALAR, "frame", runs_on_host=True)
LPIPS_VGG = Metric(
    name="lpips@vgg",
    summary="perceptual distance from the reference: LPIPS v0.1 on VGG16",
    higher_is_better=False,
    extractors=(_VGG,),
    pool=make_layer_pool(_VGG),
    needs="reference",
    models=("lpips",),
)
LPIPS_ALEX = Metric(
    name="lpips@alex",
    summary="perceptual distance from the reference: LPIPS v0.1 on AlexNet",
    higher_is_better=False,
    extractors=(_ALEX,),
    pool=make_mean_pool(_ALEX),
    needs="reference",
    models=("alex",),
)
