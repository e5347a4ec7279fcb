/*
 * Linux's half of the scenario same-commands: one small job after another through libibverbs.
 * The example `lab-peer` does the same jobs, with the same values, through our driver.
 */
#include <fcntl.h>

#include "../../../transport/examples/linux/endpoint.h"
#include "step.h"

enum {
	PORT = 1, PEER_LID = 0x21, PEER_QPN = 0x4321, SEND_PSN = 0x111111, RECEIVE_PSN = 0x222222,
	QUEUE_KEY = 0x1234, SERVICE_LEVEL = 3, DEPTH = 64, READS = 4, ACK_TIMEOUT = 14, RETRIES = 6,
	RNR_RETRIES = 5, RNR_TIMER = 12, SRQ_LIMIT = 8, REGION_BYTES = 10000, MULTICAST_LID = 0xc001,
};
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_xrcd *domain;
static struct ibv_ah_attr peer = { .dlid = PEER_LID, .sl = SERVICE_LEVEL, .port_num = PORT };
static bool ethernet;

static void job_done(const char *job)
{
	char name[64];
	snprintf(name, sizeof name, "%s%s", ethernet ? "eth-" : "", job);
	done(name);
}

static int remote_rights(enum ibv_qp_type type)
{
	return type == IBV_QPT_XRC_SEND ? 0 : type == IBV_QPT_UC ? IBV_ACCESS_REMOTE_WRITE : REMOTE;
}

static void move(struct ibv_qp *qp, enum ibv_qp_state state, int fields)
{
	struct ibv_qp_attr attributes = {
		.qp_state = state, .port_num = PORT, .qkey = QUEUE_KEY, .path_mtu = IBV_MTU_2048,
		.qp_access_flags = remote_rights(qp->qp_type),
		.dest_qp_num = PEER_QPN, .rq_psn = RECEIVE_PSN,
		.sq_psn = qp->qp_type == IBV_QPT_UD ? 0 : SEND_PSN,
		.max_rd_atomic = READS, .max_dest_rd_atomic = READS, .min_rnr_timer = RNR_TIMER,
		.timeout = ACK_TIMEOUT, .retry_cnt = RETRIES, .rnr_retry = RNR_RETRIES,
		.ah_attr = peer,
	};
	must(errno = ibv_modify_qp(qp, &attributes, IBV_QP_STATE | fields));
}

static struct ibv_qp *ready_queue_pair(enum ibv_qp_type type, struct ibv_srq *srq)
{
	bool target = type == IBV_QPT_XRC_RECV, datagram = type == IBV_QPT_UD;
	bool responds = type == IBV_QPT_RC || target;
	bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
	struct ibv_qp_init_attr_ex shape = {
		.qp_type = type, .send_cq = cq, .recv_cq = cq, .srq = srq, .pd = pd, .xrcd = domain,
		.comp_mask = target ? IBV_QP_INIT_ATTR_XRCD : IBV_QP_INIT_ATTR_PD,
		.cap = { DEPTH, DEPTH, 1, 1, 0 },
	};
	struct ibv_qp *qp = need(ibv_create_qp_ex(pd->context, &shape));
	int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	/* Our driver learns the P_Key with the path, as the verbs allow. */
	path |= IBV_QP_PKEY_INDEX;
	int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	move(qp, IBV_QPS_INIT,
	     IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
	move(qp, IBV_QPS_RTR, (datagram ? 0 : path) | (responds ? responder : 0));
	move(qp, IBV_QPS_RTS,
	     IBV_QP_SQ_PSN | (requests || target ? IBV_QP_TIMEOUT : 0) | (requests ? requester : 0));
	return qp;
}

static void queue_pair(const char *job, enum ibv_qp_type type, struct ibv_srq *srq)
{
	struct ibv_qp *qp = ready_queue_pair(type, srq);
	move(qp, IBV_QPS_ERR, 0);
	must(ibv_destroy_qp(qp));
	job_done(job);
}

static void memory(void)
{
	void *bytes = need(aligned_alloc(getpagesize(), 4 * getpagesize()));
	int rights = IBV_ACCESS_LOCAL_WRITE | REMOTE;
	struct ibv_mr *region = need(ibv_reg_mr(pd, bytes, REGION_BYTES, rights));
	done("region");
	must(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
	done("reregister");
	must(ibv_dereg_mr(region));
	done("deregister");
	need(ibv_reg_mr(pd, bytes, REGION_BYTES, 0));
	done("read-only-region");
	need(ibv_reg_mr(pd, bytes, REGION_BYTES, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	done("bindable-region");
	if (ibv_alloc_mw(pd, IBV_MW_TYPE_1))
		done("window-1");
	if (ibv_alloc_mw(pd, IBV_MW_TYPE_2))
		done("window-2");
}

static void shared_receive_queues(void)
{
	struct ibv_srq_init_attr_ex shape = {
		.attr = { .max_wr = DEPTH - 1, .max_sge = 1, .srq_limit = SRQ_LIMIT },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
		.srq_type = IBV_SRQT_BASIC, .pd = pd, .cq = cq, .xrcd = domain,
	};
	struct ibv_srq *srq = need(ibv_create_srq_ex(pd->context, &shape));
	must(errno = ibv_modify_srq(srq, &shape.attr, IBV_SRQ_LIMIT));
	done("srq");
	queue_pair("rc-on-srq", IBV_QPT_RC, srq);
	shape.srq_type = IBV_SRQT_XRC;
	shape.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
	need(ibv_create_srq_ex(pd->context, &shape));
	done("xrc-srq");
}

static void transports(void)
{
	queue_pair("rc", IBV_QPT_RC, NULL);
	queue_pair("uc", IBV_QPT_UC, NULL);
	struct ibv_qp *datagram = ready_queue_pair(IBV_QPT_UD, NULL);
	job_done("ud");
	union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 1 } };
	must(errno = ibv_attach_mcast(datagram, &group, MULTICAST_LID));
	job_done("multicast-attach");
	must(errno = ibv_detach_mcast(datagram, &group, MULTICAST_LID));
	job_done("multicast-detach");
}

static void on_infiniband(void)
{
	struct ibv_xrcd_init_attr own = {
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT
	};
	domain = need(ibv_open_xrcd(pd->context, &own));
	done("bring-up");
	memory();

	cq = need(ibv_create_cq(pd->context, 16 * DEPTH - 1, NULL, NULL, 0));
	done("cq");
	struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { 16, 10 } };
	must(errno = ibv_modify_cq(cq, &moderation));
	done("cq-moderation");
	must(errno = ibv_resize_cq(cq, 32 * DEPTH - 1));
	done("cq-resize");

	transports();
	shared_receive_queues();
	queue_pair("xrc-initiator", IBV_QPT_XRC_SEND, NULL);
	queue_pair("xrc-target", IBV_QPT_XRC_RECV, NULL);
}

/* Waits for the GID of 10.0.NETWORK.1, and gives its index in the newest version of RoCE. */
static int await_gid(uint8_t network)
{
	const union ibv_gid gid = { .raw = { [10] = 0xff, 0xff, 10, 0, network, 1 } };
	struct ibv_gid_entry table[16];
	bool has_v2 = false;
	for (;; usleep(20000)) {
		ssize_t count = ibv_query_gid_table(pd->context, table, 16, 0);
		for (ssize_t i = 0; i < count; i++) {
			bool is_v2 = table[i].gid_type == IBV_GID_TYPE_ROCE_V2;
			has_v2 |= is_v2;
			if (is_v2 == has_v2 && !memcmp(&table[i].gid, &gid, sizeof gid))
				return table[i].gid_index;
		}
	}
}

/* Our queue pair for ARP is of this kind. */
static void raw_queue_pair(void)
{
	struct ibv_qp_init_attr shape = {
		.qp_type = IBV_QPT_RAW_PACKET, .send_cq = cq, .recv_cq = cq, .cap = { DEPTH, DEPTH, 1, 2, 0 },
	};
	struct ibv_qp *qp = need(ibv_create_qp(pd, &shape));
	move(qp, IBV_QPS_INIT, IBV_QP_PORT);
	move(qp, IBV_QPS_RTR, 0);
	move(qp, IBV_QPS_RTS, 0);
}

static void on_ethernet(void)
{
	peer.is_global = 1;
	peer.grh = (struct ibv_global_route){
		.dgid.raw = { [10] = 0xff, 0xff, 10, 0, 0, 2 }, .sgid_index = await_gid(0), .hop_limit = 64,
	};
	cq = need(ibv_create_cq(pd->context, 16 * DEPTH - 1, NULL, NULL, 0));
	raw_queue_pair();
	job_done("bring-up");
	transports();
	job_done("op-required");
	must(system("ip link add link eth0 name tagged up type vlan id 7 && "
		    "ip address add 10.0.7.1/24 dev tagged"));
	await_gid(7);
	job_done("vlan");
}

int main(void)
{
	struct ibv_context *context = need(ibv_open_device(need(need(ibv_get_device_list(NULL))[0])));
	struct ibv_port_attr port;
	must(errno = ibv_query_port(context, PORT, &port));
	ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	pd = need(ibv_alloc_pd(context));
	if (ethernet)
		on_ethernet();
	else
		on_infiniband();
}
