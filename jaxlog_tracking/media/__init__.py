"""The values in a row that are not numbers: `Media`, the interface, and a file for each built-in type.

A new built-in type is exported here and in the package's `__init__.pyi`, and named in the manual's API pages. A backend
that can show it lists it in `accepted_media`.
"""

from jaxlog_tracking.media.audio import Audio
from jaxlog_tracking.media.base import Media, media_types
from jaxlog_tracking.media.histogram import Histogram
from jaxlog_tracking.media.image import Image
from jaxlog_tracking.media.table import Table
from jaxlog_tracking.media.text import Text
from jaxlog_tracking.media.video import Video

__all__ = ["Audio", "Histogram", "Image", "Media", "Table", "Text", "Video", "media_types"]
