"""PopXL's ops."""

from popxl.ops import collectives, var_updates
from popxl.ops.call import CallSiteInfo, call, call_with_info, repeat
from popxl.ops.host import host_load, host_store
from popxl.ops.indexing import *
from popxl.ops.math import *
from popxl.ops.nn import *
from popxl.ops.random import *
