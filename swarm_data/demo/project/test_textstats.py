"""What the demo's team is asked to make pass."""

import unittest


class Words(unittest.TestCase):
    def test_counts_words(self):
        from textstats.words import count_words

        self.assertEqual(count_words("one  two\nthree"), 3)


class Lines(unittest.TestCase):
    def test_counts_lines(self):
        from textstats.lines import count_lines

        self.assertEqual(count_lines("one\ntwo\n"), 2)


class Longest(unittest.TestCase):
    def test_finds_the_longest_word(self):
        from textstats.longest import longest_word

        self.assertEqual(longest_word("a swarm of bees"), "swarm")
