"""PopXL's ops."""

from popxl.ops import collectives as collectives
from popxl.ops import negative_log_likelihood as negative_log_likelihood
from popxl.ops import utils as utils
from popxl.ops import var_updates as var_updates
from popxl.ops.call import CallSiteInfo as CallSiteInfo
from popxl.ops.call import call as call
from popxl.ops.call import call_with_info as call_with_info
from popxl.ops.conditional import conditional as conditional
from popxl.ops.conditional import conditional_with_info as conditional_with_info
from popxl.ops.copies import io_tile_copy as io_tile_copy
from popxl.ops.copies import ipu_copy as ipu_copy
from popxl.ops.host import host_load as host_load
from popxl.ops.host import host_store as host_store
from popxl.ops.indexing import *
from popxl.ops.math import *
from popxl.ops.nn import *
from popxl.ops.random import *
from popxl.ops.remote import remote_code_load as remote_code_load
from popxl.ops.remote import remote_load as remote_load
from popxl.ops.remote import remote_load_ as remote_load_
from popxl.ops.remote import remote_store as remote_store
from popxl.ops.repeat import repeat as repeat
from popxl.ops.repeat import repeat_with_info as repeat_with_info
