/* What the two interfaces take from a C library, with Linux's values and layouts. */
#pragma once

#include <stddef.h>
#include <stdint.h>

extern int bareverbs_errno;
#define errno bareverbs_errno

enum {
	EPERM = 1, ENOENT = 2, EINTR = 4, EIO = 5, EBADF = 9, EAGAIN = 11, ENOMEM = 12, EACCES = 13,
	EFAULT = 14, EBUSY = 16, EEXIST = 17, ENODEV = 19, EINVAL = 22, ENOSPC = 28, ENOSYS = 38,
	ENODATA = 61, EPROTO = 71, EPROTONOSUPPORT = 93, EOPNOTSUPP = 95, EAFNOSUPPORT = 97,
	EADDRINUSE = 98, EADDRNOTAVAIL = 99, ENETDOWN = 100, ENETUNREACH = 101, ENETRESET = 102,
	ECONNABORTED = 103, ECONNRESET = 104, EISCONN = 106, ENOTCONN = 107, ETIMEDOUT = 110,
	ECONNREFUSED = 111, EHOSTUNREACH = 113,
};
enum { AF_INET = 2, AF_INET6 = 10, AF_IB = 27 };

typedef uint32_t socklen_t;
struct in_addr { uint32_t s_addr; };
struct in6_addr { uint8_t s6_addr[16]; };
struct ib_addr { union { uint8_t sib_raw[16]; uint64_t sib_addr64[2]; }; };

struct sockaddr {
	uint16_t sa_family;
	char sa_data[14];
};

struct sockaddr_in {
	uint16_t sin_family, sin_port;
	struct in_addr sin_addr;
	uint8_t sin_zero[8];
};

struct sockaddr_in6 {
	uint16_t sin6_family, sin6_port;
	uint32_t sin6_flowinfo;
	struct in6_addr sin6_addr;
	uint32_t sin6_scope_id;
};

struct sockaddr_ib {
	uint16_t sib_family, sib_pkey;
	uint32_t sib_flowinfo;
	struct ib_addr sib_addr;
	uint64_t sib_sid, sib_sid_mask, sib_scope_id;
};

struct sockaddr_storage {
	uint16_t ss_family;
	size_t _rest[128 / sizeof(size_t) - 1];
};
