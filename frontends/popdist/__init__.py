"""PopDist: this process's place among the instances that `poprun` started."""

from popdist.backend import execute_on_instances as execute_on_instances
from popdist.backend import finalizeBackend as finalizeBackend
from popdist.backend import init as init
from popdist.backend import initializeBackend as initializeBackend
from popdist.backend import isBackendInitialized as isBackendInitialized
from popdist.backend import registerBackend as registerBackend
from popdist.backend import registerDefaultBackend as registerDefaultBackend
from popdist.backend import synchronize as synchronize
from popdist.environment import checkNumIpusPerReplica as checkNumIpusPerReplica
from popdist.environment import getDeviceId as getDeviceId
from popdist.environment import getInstanceIndex as getInstanceIndex
from popdist.environment import getLocalInstanceIndex as getLocalInstanceIndex
from popdist.environment import getNumInstances as getNumInstances
from popdist.environment import getNumIpusPerReplica as getNumIpusPerReplica
from popdist.environment import getNumLocalReplicas as getNumLocalReplicas
from popdist.environment import getNumTotalReplicas as getNumTotalReplicas
from popdist.environment import getReplicaIndexOffset as getReplicaIndexOffset
from popdist.environment import isPopdistEnvSet as isPopdistEnvSet
from popdist.environment import isUniformReplicasPerInstance as isUniformReplicasPerInstance
