"""HDR and wide-gamut pictures in sRGB. Spaces go by their code points in ITU-T H.273.

FFmpeg's scaler can do this too, but takes seconds to start for each stream, and dulls colours.
"""

import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFilter

UNSPECIFIED = 2
_LINEAR, _PQ, _HLG = 8, 16, 18
YCGCO, ICTCP = 8, 14
_D65, _BT709, _BT2020 = (0.3127, 0.3290), 1, 9
_P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
# Standard-definition primaries are so near to sRGB's that they are left as they are.
_PRIMARIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,
    12: _P3,
}
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
# From ITU-R BT.2100.
_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_HLG_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408
_KNEE = 0.5
_TABLE_SIDE = 52  # a node at every fifth 8-bit value


class ColourSpace(NamedTuple):
    primaries: int
    transfer: int
    matrix: int | None = None
    """YCGCO or ICTCP if the image's bands are those; None if they are red, green and blue."""
    full_range: bool = True

    @property
    def is_ordinary(self) -> bool:
        wide = self.primaries in _PRIMARIES and self.primaries != _BT709
        return not (wide or self.matrix or self.transfer in (_LINEAR, _PQ, _HLG))

    def to_srgb(self, image: Image.Image) -> Image.Image:
        return image if self.is_ordinary else image.filter(_lookup_table(self))


@lru_cache(maxsize=16)
def _lookup_table(space: ColourSpace) -> ImageFilter.Color3DLUT:
    signal = np.indices([_TABLE_SIDE] * 3).reshape(3, -1)[::-1].T * (255 / (_TABLE_SIDE - 1))
    if space.matrix is None:
        signal /= 255
    elif space.full_range:
        signal = (signal - (0, 128, 128)) / 255
    else:
        signal = (signal - (16, 128, 128)) / (219, 224, 224)
    is_hdr = space.transfer in (_PQ, _HLG)
    if space.matrix == YCGCO:
        signal = signal @ _YCGCO_TO_RGB.T
    elif space.matrix == ICTCP:
        to_ictcp = _HLG_LMS_TO_ICTCP if space.transfer == _HLG else _LMS_TO_ICTCP
        signal = signal @ np.linalg.inv(to_ictcp).T
    light = _light(signal.clip(0, 1), space.transfer)
    if space.matrix == ICTCP:
        light = (light @ np.linalg.inv(_RGB_TO_LMS).T).clip(0)
    assumed = _BT2020 if is_hdr and space.primaries == UNSPECIFIED else _BT709
    to_xyz = _to_xyz(space.primaries if space.primaries in _PRIMARIES else assumed)
    if space.transfer == _HLG:  # scene light, to which a display adds contrast
        light *= (light @ to_xyz[1])[:, None] ** 0.2 * _HLG_PEAK_NITS / _WHITE_NITS
    light = (light @ np.linalg.solve(_to_xyz(_BT709), to_xyz).T).clip(0)
    if is_hdr:  # highlights roll off towards white; one gain for all bands keeps the hue
        brightest = light.max(1, keepdims=True).clip(_KNEE)
        light *= (1 - (1 - _KNEE) ** 2 / (brightest + 1 - 2 * _KNEE)) / brightest
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, srgb.clip(0, 1).astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Linear light, where 1 is paper white (for HLG, the peak)."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        return ratio ** (16384 / 2610) * 10_000 / _WHITE_NITS
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: int) -> np.ndarray:
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """An L, RGB or CMYK image with an ICC profile, as RGB."""
    transform = _profile_transform(profile, image.mode)
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if source.profile.profile_description in ("sRGB IEC61966-2.1", "sRGB built-in", "sRGB"):
            return None
        srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # between threads
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=shared)
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers ignore a profile that is damaged, or for another kind of image
