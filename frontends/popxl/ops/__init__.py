"""PopXL's ops."""

from popxl.ops import collectives, negative_log_likelihood, utils, var_updates
from popxl.ops.call import CallSiteInfo, call, call_with_info
from popxl.ops.conditional import conditional, conditional_with_info
from popxl.ops.copies import io_tile_copy, ipu_copy
from popxl.ops.host import host_load, host_store
from popxl.ops.indexing import *
from popxl.ops.math import *
from popxl.ops.nn import *
from popxl.ops.random import *
from popxl.ops.remote import remote_code_load, remote_load, remote_load_, remote_store
from popxl.ops.repeat import repeat, repeat_with_info
