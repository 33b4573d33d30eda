"""Holds the settings under which Django's own tests run, and a runner that records each outcome."""

import json
import os
import unittest

from django.test.runner import DiscoverRunner
from verdict import FAILED, PASSED, SKIPPED

DATABASES = {alias: {"ENGINE": os.environ["SUITE_ENGINE"]} for alias in ("default", "other")}
SECRET_KEY = "only for tests"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DEFAULT_AUTO_FIELD = os.environ["SUITE_AUTO_FIELD"]
USE_TZ = False
TEST_RUNNER = "django_settings.Runner"


class _Result(unittest.TextTestResult):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append(test.id())


class Runner(DiscoverRunner):
    def get_resultclass(self):
        return _Result

    def suite_result(self, suite, result, **options):
        def names(tests):
            # A subtest stands for its whole test.
            return [getattr(test, "test_case", test).id() for test, _ in tests]

        outcomes = dict.fromkeys(names(result.skipped + result.expectedFailures), SKIPPED)
        outcomes |= dict.fromkeys(result.passed, PASSED)
        outcomes |= dict.fromkeys(names(result.errors + result.failures), FAILED)
        outcomes |= {test.id(): FAILED for test in result.unexpectedSuccesses}
        with open(os.environ["SUITE_OUTCOMES"], "w") as file:
            json.dump(outcomes, file)
        return super().suite_result(suite, result, **options)
