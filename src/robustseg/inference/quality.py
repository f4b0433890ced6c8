"""The quality score, which ranks the predictions of one model by their expected mIoU, without labels.

    p       = softmax(logits / temperature)
    y       = the one-hot predicted mask
    iou     = sum(p * y) / (sum(p) + sum(y) - sum(p * y))       for each class
    weight  = mean(p) / (mean(p) + half_weight_fraction)        for each class
    quality = 100 * sum(weight * iou) / sum(weight)

`iou` is the soft IoU: the overlap of the mask with a ground truth that is drawn from `p`. `weight` is a proxy
for the probability that the class occurs in the image. A class that has probability mass but no predicted
pixel thus counts with an IoU of 0. Without it, a mask that misses every object would get the highest score.
"""

import math

import numpy as np

from robustseg.inference.arrays import get_namespace, to_numpy
from robustseg.inference.postprocess import Prediction

# Below 1, so that the small probabilities of a class across a large background do not outweigh its object.
_TEMPERATURE = 0.7
_HALF_WEIGHT_FRACTION = 0.001
_MAX_CELL_COUNT = 1 << 14  # Larger logit maps are subsampled, which bounds the time and the memory.


def estimate_quality(prediction: Prediction) -> float:
    """Return the quality score of `prediction` from 0 to 100, or 0 if its logits are not finite.

    It ranks images, and is not an estimate of their mIoU.
    """
    logits_hwc = prediction.coarse_logits_hwc
    xp, (height, width, class_count) = get_namespace(logits_hwc), logits_hwc.shape
    stride = math.ceil(math.sqrt(height * width / _MAX_CELL_COUNT))
    # With the classes first, each reduction runs over contiguous memory.
    logits_cn = xp.moveaxis(logits_hwc[::stride, ::stride], 2, 0).flatten().reshape(class_count, -1)
    logits_cn = logits_cn - xp.amax(logits_cn, 0)
    is_predicted_cn = logits_cn == 0
    probabilities_cn = xp.exp(logits_cn / _TEMPERATURE)
    probabilities_cn /= probabilities_cn.sum(0)
    intersections_c, masses_c, predicted_counts_c = (
        to_numpy(values_cn.sum(1))
        for values_cn in (probabilities_cn * is_predicted_cn, probabilities_cn, is_predicted_cn)
    )
    # A union is at least 1 if its class is predicted. Otherwise the intersection is 0.
    iou_c = intersections_c / np.maximum(masses_c + predicted_counts_c - intersections_c, 1)
    weights_c = masses_c / (masses_c + _HALF_WEIGHT_FRACTION * logits_cn.shape[1])
    return float(np.nan_to_num(100 * np.average(iou_c, weights=weights_c)).clip(0, 100))
