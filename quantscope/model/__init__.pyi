"""What other packages share. Each name is imported on first use."""

from .activations import value_inputs as value_inputs
from .edit import GraphEdit as GraphEdit
from .graph import Graph as Graph, Namer as Namer, Node as Node
from .layers import Layer as Layer
from .load import Model as Model, load_model as load_model
from .network import Network as Network, build_network as build_network
from .prepared import PreparedSamples as PreparedSamples
from .recorded import Recorded as Recorded
from .segment import Segment as Segment
from .session import OrtSession as OrtSession, SwitchingSession as SwitchingSession, blaming as blaming
