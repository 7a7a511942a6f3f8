// The host's handler: the kernels run on XLA's own thread, in XLA's own buffers.
#include "xla.h"

XLA_FFI_DEFINE_HANDLER_SYMBOL(yolojax_handler, yolojax::handle<yolojax::launch_operator>, yolojax::binding());
