"""The learned AutoAugment policies for detection (Zoph et al., 2019), as published with EfficientDet."""

from jaxinput.ops.augment.operations import Step

SubPolicy = tuple[Step, ...]

_V1 = (
    (Step("TranslateX", 0.6, 4), Step("Equalize", 0.8, 10)),
    (Step("in:TranslateY", 0.2, 2), Step("Cutout", 0.8, 8)),
    (Step("Sharpness", 0.0, 8), Step("ShearX", 0.4, 0)),
    (Step("ShearY", 1.0, 2), Step("in:TranslateY", 0.6, 6)),
    (Step("Rotate", 0.6, 10), Step("Color", 1.0, 6)),
    (Step("Color", 0.0, 0), Step("in:ShearX", 0.8, 4)),
    (Step("in:ShearY", 0.8, 2), Step("in:Flip", 0.0, 10)),
    (Step("Equalize", 0.6, 10), Step("TranslateX", 0.2, 2)),
    (Step("Color", 1.0, 10), Step("in:TranslateY", 0.4, 6)),
    (Step("Rotate", 0.8, 10), Step("Contrast", 0.0, 10)),
    (Step("Cutout", 0.2, 2), Step("Brightness", 0.8, 10)),
    (Step("Color", 1.0, 6), Step("Equalize", 1.0, 2)),
    (Step("in:Cutout", 0.4, 6), Step("in:TranslateY", 0.8, 2)),
    (Step("Color", 0.2, 8), Step("Rotate", 0.8, 10)),
    (Step("Sharpness", 0.4, 4), Step("in:TranslateY", 0.0, 4)),
    (Step("Sharpness", 1.0, 4), Step("SolarizeAdd", 0.4, 4)),
    (Step("Rotate", 1.0, 8), Step("Sharpness", 0.2, 8)),
    (Step("ShearY", 0.6, 10), Step("in:Equalize", 0.6, 8)),
    (Step("ShearX", 0.2, 6), Step("in:TranslateY", 0.2, 10)),
    (Step("SolarizeAdd", 0.6, 8), Step("Brightness", 0.8, 10)),
)

_V2 = (
    (Step("Color", 0.0, 6), Step("Cutout", 0.6, 8), Step("Sharpness", 0.4, 8)),
    (Step("Rotate", 0.4, 8), Step("Sharpness", 0.4, 2), Step("Rotate", 0.8, 10)),
    (Step("TranslateY", 1.0, 8), Step("AutoContrast", 0.8, 2)),
    (Step("AutoContrast", 0.4, 6), Step("ShearX", 0.8, 8), Step("Brightness", 0.0, 10)),
    (Step("SolarizeAdd", 0.2, 6), Step("Contrast", 0.0, 10), Step("AutoContrast", 0.6, 0)),
    (Step("Cutout", 0.2, 0), Step("Solarize", 0.8, 8), Step("Color", 1.0, 4)),
    (Step("TranslateY", 0.0, 4), Step("Equalize", 0.6, 8), Step("Solarize", 0.0, 10)),
    (Step("TranslateY", 0.2, 2), Step("ShearY", 0.8, 8), Step("Rotate", 0.8, 8)),
    (Step("Cutout", 0.8, 8), Step("Brightness", 0.8, 8), Step("Cutout", 0.2, 2)),
    (Step("Color", 0.8, 4), Step("TranslateY", 1.0, 6), Step("Rotate", 0.6, 6)),
    (Step("Rotate", 0.6, 10), Step("BoxCutout", 1.0, 4), Step("Cutout", 0.2, 8)),
    (Step("Rotate", 0.0, 0), Step("Equalize", 0.6, 6), Step("ShearY", 0.6, 8)),
    (Step("Brightness", 0.8, 8), Step("AutoContrast", 0.4, 2), Step("Brightness", 0.2, 2)),
    (Step("TranslateY", 0.4, 8), Step("Solarize", 0.4, 6), Step("SolarizeAdd", 0.2, 10)),
    (Step("Contrast", 1.0, 10), Step("SolarizeAdd", 0.2, 8), Step("Equalize", 0.2, 4)),
)

_V3 = (
    (Step("Posterize", 0.8, 2), Step("TranslateX", 1.0, 8)),
    (Step("BoxCutout", 0.2, 10), Step("Sharpness", 1.0, 8)),
    (Step("Rotate", 0.6, 8), Step("Rotate", 0.8, 10)),
    (Step("Equalize", 0.8, 10), Step("AutoContrast", 0.2, 10)),
    (Step("SolarizeAdd", 0.2, 2), Step("TranslateY", 0.2, 8)),
    (Step("Sharpness", 0.0, 2), Step("Color", 0.4, 8)),
    (Step("Equalize", 1.0, 8), Step("TranslateY", 1.0, 8)),
    (Step("Posterize", 0.6, 2), Step("Rotate", 0.0, 10)),
    (Step("AutoContrast", 0.6, 0), Step("Rotate", 1.0, 6)),
    (Step("Equalize", 0.0, 4), Step("Cutout", 0.8, 10)),
    (Step("Brightness", 1.0, 2), Step("TranslateY", 1.0, 6)),
    (Step("Contrast", 0.0, 2), Step("ShearY", 0.8, 0)),
    (Step("AutoContrast", 0.8, 10), Step("Contrast", 0.2, 10)),
    (Step("Rotate", 1.0, 10), Step("Cutout", 1.0, 10)),
    (Step("SolarizeAdd", 0.8, 6), Step("Equalize", 0.8, 8)),
)

POLICIES: dict[str, tuple[SubPolicy, ...]] = {
    "v0": _V1[:5],
    "v1": _V1,
    "v2": _V2,
    "v3": _V3,
    "test": ((Step("TranslateX", 1.0, 4), Step("Equalize", 1.0, 10)),),
}

RAND_AUGMENT_OPERATIONS = (
    "Equalize",
    "Solarize",
    "Color",
    "Cutout",
    "SolarizeAdd",
    "TranslateX",
    "TranslateY",
    "ShearX",
    "ShearY",
    "Rotate",
)
