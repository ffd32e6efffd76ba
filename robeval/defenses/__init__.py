"""Stages, samplers and the defense that chains them. Importing this registers the stage types."""

from robeval.plugins import import_modules

import_modules(__name__)
