"""fusel's losses in `transformers`, PEFT and TRL, none of which is imported until it is needed."""

from ._cache import CacheWriter, TeacherCache
from ._head import head
from ._patch import patch
from ._trl import patch_trl

__all__ = ["CacheWriter", "TeacherCache", "head", "patch", "patch_trl"]
