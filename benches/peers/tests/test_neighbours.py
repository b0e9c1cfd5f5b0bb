import unittest

from binding import Conv
from neighbours import around, evenness
from shapes import Layer


def layer(image: list[int], weights: list[int], stride: int = 1, padding: int = 0, groups: int = 1) -> Layer:
    return Layer("suite", "layer", Conv(image, weights, [stride] * 2, [padding] * 2, [1, 1], groups))


def by_change(base: Layer) -> dict[str, Layer]:
    return {neighbour.name.split()[1]: neighbour for neighbour in around(base)}


class Neighbours(unittest.TestCase):
    def test_a_depthwise_layer_stays_depthwise_and_keeps_its_output(self) -> None:
        found = by_change(layer([1, 8, 9, 9], [8, 1, 3, 3], padding=1, groups=8))
        self.assertEqual(found["groups+1"].conv, layer([1, 9, 9, 9], [9, 1, 3, 3], padding=1, groups=9).conv)
        self.assertNotIn("groups-8", found)
        self.assertEqual([found[change].output for change in ("filter-2", "filter+2")], [[1, 8, 9, 9]] * 2)

    def test_a_patch_embedding_stays_one(self) -> None:
        found = by_change(layer([1, 3, 32, 32], [16, 3, 4, 4], stride=4))
        self.assertEqual(found["filter+2"].conv, layer([1, 3, 32, 32], [16, 3, 6, 6], stride=6).conv)
        self.assertEqual(found["inputs+1"].conv.filter, [16, 4, 4, 4])

    def test_only_what_is_slower_by_both_measures_is_uneven(self) -> None:
        small = layer([1, 8, 99, 99], [8, 1, 3, 3], padding=1, groups=8)
        large = by_change(small)["filter+2"]
        self.assertEqual(evenness((small, 1.0), (large, 2.0)), 1.0)
        self.assertAlmostEqual(evenness((small, 9.0), (large, 100.0)), 0.25)
        self.assertAlmostEqual(evenness((large, 100.0), (small, 9.0)), 0.25)
        self.assertAlmostEqual(evenness((small, 4.0), (large, 1.0)), 0.25, places=2)
