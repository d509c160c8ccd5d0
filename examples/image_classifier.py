"""Classify images with timm, which needs torchvision. Give it image files, or it draws fractals."""

import sys

import timm
import torch
from PIL import Image

from magi_compiler import explain, magi_compile

model = magi_compile(timm.create_model("resnet18.a1_in1k", pretrained=True).eval())
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

drawn = (Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), detail) for detail in (5, 10, 20, 40, 80))
images = [transform(image.convert("RGB")) for image in list(map(Image.open, sys.argv[1:])) or drawn]
with torch.inference_mode():
    result = torch.cat([model(batch).softmax(1) for batch in torch.stack(images).split(3)])
for probability, index in zip(*result.max(1), strict=True):
    print(f"{probability:4.0%}  {timm.data.ImageNetInfo().index_to_description(int(index))}")
print(explain(model))
