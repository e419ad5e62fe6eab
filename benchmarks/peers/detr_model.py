"""Runs facebook/detr-resnet-50 for benchmarks/pretrained_detr.py. Each input line names a task's file."""

import io
import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection

NAME = "facebook/detr-resnet-50"


def main() -> None:
    model, processor = DetrForObjectDetection.from_pretrained(NAME).eval(), AutoImageProcessor.from_pretrained(NAME)
    model = model.to(memory_format=torch.channels_last)
    for line in sys.stdin:
        task = dict(np.load(path := line.strip()))
        if "encoded" in task:
            image = Image.open(io.BytesIO(task["encoded"].tobytes())).convert("RGB")
            canvas = {"pad_size": dict(zip(("height", "width"), task["canvas"].tolist()))} if "canvas" in task else {}  # noqa: B905
            with torch.inference_mode():
                out = model(**processor(image, return_tensors="pt", **canvas))
            (found,) = processor.post_process_object_detection(out, 0.0, [image.size[::-1]])
            scores, classes, boxes = found["scores"], found["labels"], found["boxes"]
        else:
            pixels, mask = (torch.from_numpy(task[key])[None] for key in ("images", "pixel_mask"))
            with torch.inference_mode():
                out = model(pixel_values=pixels.permute(0, 3, 1, 2), pixel_mask=mask.long())
            (scores, classes), boxes = out.logits[0].softmax(-1)[:, :-1].max(-1), out.pred_boxes[0]
        np.savez(path, boxes=boxes.numpy(), scores=scores.numpy(), classes=classes.numpy())
        print("done", flush=True)


if __name__ == "__main__":
    main()
