/* What is inside a DLPack capsule, legacy and versioned. */

#define kDLCUDA 2

typedef struct { int32_t device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code; uint8_t bits; uint16_t lanes; } DLDataType;
typedef struct { uint32_t major; uint32_t minor; } DLPackVersion;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    DLTensor dl_tensor;
    void *manager_ctx;
    void *deleter;
} DLManagedTensor;

typedef struct {
    DLPackVersion version;
    void *manager_ctx;
    void *deleter;
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
