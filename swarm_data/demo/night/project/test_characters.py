import unittest

from textstats.characters import count_characters


class CharactersTest(unittest.TestCase):
    def test_count_includes_spaces(self):
        self.assertEqual(count_characters("a b"), 3)
