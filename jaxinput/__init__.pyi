from .errors import DataError as DataError
from .errors import StorageError as StorageError
from .source import Source as Source
from .sources.opening import open_source as open_source
