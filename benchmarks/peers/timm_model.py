"""Classifies photographs with a timm model, through timm's own transform and as jaxinput prepared them."""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

if __name__ == "__main__":
    torch.set_num_threads(1)
    model = timm.create_model(sys.argv[1], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    print(json.dumps(model.pretrained_cfg), flush=True)
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        theirs, ours = (
            transform(Image.open(folder / "image").convert("RGB")),
            torch.tensor(np.load(folder / "ours.npy")),
        )
        with torch.inference_mode():
            classes = model(torch.stack([theirs, ours])).argmax(1).tolist()
        levels = (theirs - ours).abs() * 255 * torch.tensor(model.pretrained_cfg["std"])[:, None, None]
        print(json.dumps([*classes, levels.mean().item()]), flush=True)
