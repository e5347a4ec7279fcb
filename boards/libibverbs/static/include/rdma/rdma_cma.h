/* librdmacm for firmware; rdma-core's manual describes each call. */
#pragma once

#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

enum rdma_cm_event_type {
	RDMA_CM_EVENT_ADDR_RESOLVED = 0, RDMA_CM_EVENT_ADDR_ERROR = 1, RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
	RDMA_CM_EVENT_ROUTE_ERROR = 3, RDMA_CM_EVENT_CONNECT_REQUEST = 4,
	RDMA_CM_EVENT_CONNECT_RESPONSE = 5, RDMA_CM_EVENT_CONNECT_ERROR = 6,
	RDMA_CM_EVENT_UNREACHABLE = 7, RDMA_CM_EVENT_REJECTED = 8, RDMA_CM_EVENT_ESTABLISHED = 9,
	RDMA_CM_EVENT_DISCONNECTED = 10, RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
	RDMA_CM_EVENT_MULTICAST_JOIN = 12, RDMA_CM_EVENT_MULTICAST_ERROR = 13,
	RDMA_CM_EVENT_ADDR_CHANGE = 14, RDMA_CM_EVENT_TIMEWAIT_EXIT = 15,
};
enum rdma_port_space {
	RDMA_PS_IPOIB = 0x0002, RDMA_PS_TCP = 0x0106, RDMA_PS_UDP = 0x0111, RDMA_PS_IB = 0x013f,
};
enum { RDMA_UDP_QKEY = 0x01234567 };
enum { RDMA_MAX_RESP_RES = 0xff, RDMA_MAX_INIT_DEPTH = 0xff };
enum { RAI_PASSIVE = 1 << 0, RAI_NUMERICHOST = 1 << 1, RAI_NOROUTE = 1 << 2, RAI_FAMILY = 1 << 3 };
enum rdma_cm_join_mc_attr_mask {
	RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1 << 0, RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 1 << 1,
	RDMA_CM_JOIN_MC_ATTR_RESERVED = 1 << 2,
};
enum rdma_cm_mc_join_flags {
	RDMA_MC_JOIN_FLAG_FULLMEMBER = 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1,
};
enum { RDMA_OPTION_ID = 0, RDMA_OPTION_IB = 1 };
enum {
	RDMA_OPTION_ID_TOS = 0, RDMA_OPTION_ID_REUSEADDR = 1, RDMA_OPTION_ID_AFONLY = 2,
	RDMA_OPTION_ID_ACK_TIMEOUT = 3, RDMA_OPTION_IB_PATH = 1,
};

struct ibv_sa_path_rec {
	union ibv_gid dgid, sgid;
	uint16_t dlid, slid;
	int raw_traffic;
	uint32_t flow_label;
	uint8_t hop_limit, traffic_class;
	int reversible;
	uint8_t numb_path;
	uint16_t pkey;
	uint8_t sl, mtu_selector, mtu, rate_selector, rate, packet_life_time_selector, packet_life_time,
		preference;
};

struct ibv_ece {
	uint32_t vendor_id, options, comp_mask;
};

struct rdma_ib_addr {
	union ibv_gid sgid, dgid;
	uint16_t pkey;
};

struct rdma_addr {
	union {
		struct sockaddr src_addr;
		struct sockaddr_in src_sin;
		struct sockaddr_in6 src_sin6;
		struct sockaddr_storage src_storage;
	};
	union {
		struct sockaddr dst_addr;
		struct sockaddr_in dst_sin;
		struct sockaddr_in6 dst_sin6;
		struct sockaddr_storage dst_storage;
	};
	union { struct rdma_ib_addr ibaddr; } addr;
};

struct rdma_route {
	struct rdma_addr addr;
	struct ibv_sa_path_rec *path_rec;
	int num_paths;
};

struct rdma_event_channel {
	int fd;
};

struct rdma_cm_id {
	struct ibv_context *verbs;
	struct rdma_event_channel *channel;
	void *context;
	struct ibv_qp *qp;
	struct rdma_route route;
	uint32_t ps;
	uint8_t port_num;
	struct rdma_cm_event *event;
	struct ibv_comp_channel *send_cq_channel;
	struct ibv_cq *send_cq;
	struct ibv_comp_channel *recv_cq_channel;
	struct ibv_cq *recv_cq;
	struct ibv_srq *srq;
	struct ibv_pd *pd;
	uint32_t qp_type;
};

struct rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len, responder_resources, initiator_depth, flow_control, retry_count,
		rnr_retry_count, srq;
	uint32_t qp_num;
};

struct rdma_ud_param {
	const void *private_data;
	uint8_t private_data_len;
	struct ibv_ah_attr ah_attr;
	uint32_t qp_num, qkey;
};

struct rdma_cm_event {
	struct rdma_cm_id *id, *listen_id;
	uint32_t event;
	int status;
	union { struct rdma_conn_param conn; struct rdma_ud_param ud; } param;
};

struct rdma_addrinfo {
	int ai_flags, ai_family;
	uint32_t ai_qp_type, ai_port_space, ai_src_len, ai_dst_len;
	struct sockaddr *ai_src_addr, *ai_dst_addr;
	char *ai_src_canonname, *ai_dst_canonname;
	size_t ai_route_len;
	void *ai_route;
	size_t ai_connect_len;
	void *ai_connect;
	struct rdma_addrinfo *ai_next;
};

struct rdma_cm_join_mc_attr_ex {
	uint32_t comp_mask, join_flags;
	struct sockaddr *addr;
};

struct ibv_context **rdma_get_devices(int *count);
void rdma_free_devices(struct ibv_context **list);

struct rdma_event_channel *rdma_create_event_channel(void);
void rdma_destroy_event_channel(struct rdma_event_channel *channel);
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event);
int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel);

int rdma_ack_cm_event(struct rdma_cm_event *event);
const char *rdma_event_str(uint32_t kind);

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
	uint32_t space);
int rdma_destroy_id(struct rdma_cm_id *id);

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t length);
int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece);
int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece);

int rdma_getaddrinfo(const char *host, const char *service, const struct rdma_addrinfo *hints,
	struct rdma_addrinfo **result);
void rdma_freeaddrinfo(struct rdma_addrinfo *list);

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address);
uint16_t rdma_get_src_port(struct rdma_cm_id *id);
uint16_t rdma_get_dst_port(struct rdma_cm_id *id);

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source,
	struct sockaddr *destination, int milliseconds);
int rdma_resolve_route(struct rdma_cm_id *id, int milliseconds);

int rdma_listen(struct rdma_cm_id *id, int backlog);

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters);
int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *parameters);
int rdma_establish(struct rdma_cm_id *id);
int rdma_notify(struct rdma_cm_id *id, uint32_t event);

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t length);
int rdma_reject_ece(struct rdma_cm_id *id, const void *data, uint8_t length);
int rdma_disconnect(struct rdma_cm_id *id);

int rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *info, struct ibv_pd *pd,
	struct ibv_qp_init_attr *attributes);
void rdma_destroy_ep(struct rdma_cm_id *id);
int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **id);

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd,
	struct ibv_qp_init_attr *attributes);
int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attributes);
void rdma_destroy_qp(struct rdma_cm_id *id);
int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd,
	struct ibv_srq_init_attr *attributes);
int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attributes);
void rdma_destroy_srq(struct rdma_cm_id *id);

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attributes, int *mask);

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *address, void *context);
int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *attributes,
	void *context);
int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *address);

static inline struct sockaddr *rdma_get_local_addr(struct rdma_cm_id *id) { return &id->route.addr.src_addr; }
static inline struct sockaddr *rdma_get_peer_addr(struct rdma_cm_id *id) { return &id->route.addr.dst_addr; }

#ifdef __cplusplus
}
#endif
