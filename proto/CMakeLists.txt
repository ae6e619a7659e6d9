gradpool_proto(tensor_proto gradpool/v1/tensor.proto)
