/* librdmacm's shorthands for an ID's own queues. They return 0, or -1 and set errno. */
#pragma once

#include <rdma/rdma_cma.h>

static inline int rdma_seterrno(int error) { return error ? (errno = error, -1) : 0; }

#define BAREVERBS_REGISTER(name, access) \
	static inline struct ibv_mr *name(struct rdma_cm_id *id, void *addr, size_t length) \
	{ \
		return ibv_reg_mr(id->pd, addr, length, IBV_ACCESS_LOCAL_WRITE | (access)); \
	}
BAREVERBS_REGISTER(rdma_reg_msgs, 0)
BAREVERBS_REGISTER(rdma_reg_read, IBV_ACCESS_REMOTE_READ)
BAREVERBS_REGISTER(rdma_reg_write, IBV_ACCESS_REMOTE_WRITE)

static inline int rdma_dereg_mr(struct ibv_mr *mr) { return rdma_seterrno(ibv_dereg_mr(mr)); }

static inline int rdma_post_recvv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl, int nsge)
{
	struct ibv_recv_wr *bad, wr = { (uintptr_t)context, NULL, sgl, nsge };
	return rdma_seterrno(id->srq ? ibv_post_srq_recv(id->srq, &wr, &bad) : ibv_post_recv(id->qp, &wr, &bad));
}

static inline int bareverbs_post(struct rdma_cm_id *id, struct ibv_send_wr *wr, void *context,
	struct ibv_sge *sgl, int nsge, int flags)
{
	struct ibv_send_wr *bad;
	wr->wr_id = (uintptr_t)context, wr->sg_list = sgl, wr->num_sge = nsge, wr->send_flags = flags;
	return rdma_seterrno(ibv_post_send(id->qp, wr, &bad));
}

static inline int rdma_post_sendv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl, int nsge, int flags)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };
	return bareverbs_post(id, &wr, context, sgl, nsge, flags);
}

#define BAREVERBS_SGE { (uintptr_t)addr, (uint32_t)length, mr ? mr->lkey : 0 }

static inline int rdma_post_recv(struct rdma_cm_id *id, void *context, void *addr, size_t length, struct ibv_mr *mr)
{
	struct ibv_sge sge = BAREVERBS_SGE;
	return rdma_post_recvv(id, context, &sge, 1);
}

static inline int rdma_post_send(struct rdma_cm_id *id, void *context, void *addr, size_t length,
	struct ibv_mr *mr, int flags)
{
	struct ibv_sge sge = BAREVERBS_SGE;
	return rdma_post_sendv(id, context, &sge, 1, flags);
}

#define BAREVERBS_TRANSFER(name, code) \
	static inline int name##v(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl, int nsge, \
		int flags, uint64_t remote_addr, uint32_t rkey) \
	{ \
		struct ibv_send_wr wr = { .opcode = code, .wr = { .rdma = { remote_addr, rkey } } }; \
		return bareverbs_post(id, &wr, context, sgl, nsge, flags); \
	} \
	static inline int name(struct rdma_cm_id *id, void *context, void *addr, size_t length, \
		struct ibv_mr *mr, int flags, uint64_t remote_addr, uint32_t rkey) \
	{ \
		struct ibv_sge sge = BAREVERBS_SGE; \
		return name##v(id, context, &sge, 1, flags, remote_addr, rkey); \
	}
BAREVERBS_TRANSFER(rdma_post_read, IBV_WR_RDMA_READ)
BAREVERBS_TRANSFER(rdma_post_write, IBV_WR_RDMA_WRITE)

static inline int rdma_post_ud_send(struct rdma_cm_id *id, void *context, void *addr, size_t length,
	struct ibv_mr *mr, int flags, struct ibv_ah *ah, uint32_t remote_qpn)
{
	struct ibv_sge sge = BAREVERBS_SGE;
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .wr = { .ud = { ah, remote_qpn, RDMA_UDP_QKEY } } };
	return bareverbs_post(id, &wr, context, &sge, 1, flags);
}

/* These two return 1, or -1. */
static inline int bareverbs_await(struct ibv_cq *cq, struct ibv_wc *wc)
{
	int count;
	while (!(count = ibv_poll_cq(cq, 1, wc)))
		;
	return count < 0 ? rdma_seterrno(EIO) : count;
}

static inline int rdma_get_send_comp(struct rdma_cm_id *id, struct ibv_wc *wc) { return bareverbs_await(id->send_cq, wc); }
static inline int rdma_get_recv_comp(struct rdma_cm_id *id, struct ibv_wc *wc) { return bareverbs_await(id->recv_cq, wc); }
