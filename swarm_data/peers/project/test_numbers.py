"""Each class is one goal's check. The project's own gate is only `Sound`."""

import unittest
from pathlib import Path


class Sound(unittest.TestCase):
    def test_every_module_compiles(self):
        for file in Path().glob("*.py"):
            compile(file.read_text(), file.name, "exec")


class Prime(unittest.TestCase):
    def test_knows_primes(self):
        from prime import is_prime

        self.assertEqual([n for n in range(12) if is_prime(n)], [2, 3, 5, 7, 11])


class Fib(unittest.TestCase):
    def test_counts_rabbits(self):
        from fib import fib

        self.assertEqual(fib(10), 55)


class Both(unittest.TestCase):
    def test_builds_on_the_others(self):
        from both import prime_fibs

        self.assertEqual(prime_fibs(8), [2, 3, 5, 13])
