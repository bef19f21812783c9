"""PopVision's analysis library, for the traces and the reports that poprep writes."""

from pva.reports import ProgramVisitor as ProgramVisitor
from pva.reports import Report as Report
from pva.reports import openReport as openReport
from pva.traces import Event as Event
from pva.traces import Process as Process
from pva.traces import Thread as Thread
from pva.traces import Trace as Trace
from pva.traces import openTrace as openTrace
