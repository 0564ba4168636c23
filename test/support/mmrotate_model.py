"""Usage: python -m mylib run -m support.mmrotate_model FOLDER. Trains and validates a small Oriented R-CNN.

DOTAMetric starts new Python processes, which run the top of this file again.
"""

import collections.abc
import json
import sys
from pathlib import Path

collections.Sequence = collections.abc.Sequence  # mmrotate 1.0.0rc1 looks for it there

CONFIG = ".mim/configs/oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py"


def write_bars(folder, side):
    """A data set in DOTA's format."""
    import cv2
    import numpy as np

    for index in range(4):
        corners = cv2.boxPoints(((28 + 3 * index, 32), (36, 16), 25 * index))
        cv2.imwrite(
            str(folder / f"{index}.png"),
            cv2.fillPoly(np.zeros((side, side, 3), np.uint8), [np.int32(corners)], (255,) * 3),
        )
        (folder / f"{index}.txt").write_text(" ".join(map(str, corners.ravel())) + " plane 0\n")


def main(folder):
    import mmrotate
    import numpy as np
    from mmrotate.evaluation.functional.mean_ap import tpfp_default

    from support.mmdet_models import R_CNN, SIDE, small_config, train_and_validate, use_small_images

    write_bars(folder, SIDE)
    config = small_config(Path(mmrotate.__file__).parent / CONFIG, R_CNN | {"test_cfg.rcnn.max_per_img": 100})
    use_small_images(config, folder, ann_file=str(folder), data_prefix={"img_path": str(folder)})
    outcome = train_and_validate(config)

    truth = np.float32([[20, 20, 30, 6, 0.5]])
    found = np.float32([[20, 20, 30, 6, -0.5, 0.9], [21, 20, 30, 6, 0.5, 0.8]])  # the score comes last
    outcome["true positives"] = tpfp_default(found, truth, truth[:0])[0].tolist()
    (folder / "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
