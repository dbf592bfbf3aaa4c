/* UCP. It reads only the fields that a mask names, so a struct whose name is listed as a prefix in
   check_layout.py stops after the last field that meshcore sets. That suits every version. */

#define UCP_API_MAJOR 1
#define UCS_OK 0
#define UCS_INPROGRESS 1
#define UCS_ERR_BUSY -15
#define UCS_ERR_LAST -100
#define UCS_THREAD_MODE_SINGLE 0
#define UCS_MEMORY_TYPE_HOST 0
#define UCS_MEMORY_TYPE_CUDA 1
#define UCP_PARAM_FIELD_FEATURES 1
#define UCP_FEATURE_TAG 1
#define UCP_FEATURE_RMA 2
#define UCP_FEATURE_WAKEUP 16
#define UCP_ATTR_FIELD_MEMORY_TYPES 4
#define UCP_WORKER_PARAM_FIELD_THREAD_MODE 1
#define UCP_EP_PARAM_FIELD_REMOTE_ADDRESS 1
#define UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE 2
#define UCP_EP_PARAM_FIELD_ERR_HANDLER 4
#define UCP_ERR_HANDLING_MODE_PEER 1
#define UCP_EP_CLOSE_FLAG_FORCE 1
#define UCP_MEM_MAP_PARAM_FIELD_ADDRESS 1
#define UCP_MEM_MAP_PARAM_FIELD_LENGTH 2
#define UCP_MEM_MAP_PARAM_FIELD_PROT 8
#define UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE 16
#define UCP_MEM_MAP_PROT_LOCAL_READ 1
#define UCP_MEM_MAP_PROT_LOCAL_WRITE 2
#define UCP_MEM_MAP_PROT_REMOTE_READ 256
#define UCP_MEM_MAP_PROT_REMOTE_WRITE 512
#define UCP_OP_ATTR_FIELD_FLAGS 16
#define UCP_OP_ATTR_FIELD_MEMORY_TYPE 64

typedef int8_t ucs_status_t;
typedef void *ucs_status_ptr_t;
typedef uint64_t ucp_tag_t;
typedef struct ucp_context *ucp_context_h;
typedef struct ucp_worker *ucp_worker_h;
typedef struct ucp_ep *ucp_ep_h;
typedef struct ucp_mem *ucp_mem_h;
typedef struct ucp_rkey *ucp_rkey_h;
typedef struct ucp_config ucp_config_t;
typedef struct ucp_address ucp_address_t;

typedef struct { uint64_t field_mask; uint64_t features; } ucp_params_t;
typedef struct { uint64_t field_mask; int thread_mode; } ucp_worker_params_t;

typedef struct {
    uint64_t field_mask;
    size_t request_size;
    int thread_mode;
    uint64_t memory_types;
} ucp_context_attr_t;

typedef struct {
    void (*cb)(void *arg, ucp_ep_h ep, ucs_status_t status);
    void *arg;
} ucp_err_handler_t;

typedef struct {
    uint64_t field_mask;
    const ucp_address_t *address;
    int err_mode;
    ucp_err_handler_t err_handler;
} ucp_ep_params_t;

typedef struct {
    uint32_t op_attr_mask;
    uint32_t flags;
    void *request;
    void *cb;
    uint64_t datatype;
    void *user_data;
    void *reply_buffer;
    int memory_type;
} ucp_request_param_t;

typedef struct {
    uint64_t field_mask;
    void *address;
    size_t length;
    unsigned flags;
    unsigned prot;
    int memory_type;
} ucp_mem_map_params_t;

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release);
const char *ucs_status_string(ucs_status_t status);
ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *context);
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attributes);
void ucp_context_print_info(const ucp_context_h context, FILE *stream);
void ucp_cleanup(ucp_context_h context);

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker);
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address, size_t *size);
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);
unsigned ucp_worker_progress(ucp_worker_h worker);
ucs_status_t ucp_worker_arm(ucp_worker_h worker);
ucs_status_t ucp_worker_signal(ucp_worker_h worker);
void ucp_worker_destroy(ucp_worker_h worker);

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep);
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh);
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);
ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **buffer, size_t *size);
void ucp_rkey_buffer_release(void *buffer);
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *rkey);
void ucp_rkey_destroy(ucp_rkey_h rkey);

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t size, uint64_t address, ucp_rkey_h rkey, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t size, uint64_t address, ucp_rkey_h rkey, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t size, ucp_tag_t tag, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t size, ucp_tag_t tag, ucp_tag_t mask, const ucp_request_param_t *param);
ucs_status_t ucp_request_check_status(void *request);
void ucp_request_cancel(ucp_worker_h worker, void *request);
void ucp_request_free(void *request);
