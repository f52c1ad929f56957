//! Telling, packet by packet, the requests that reach a sandbox from the answers to its own.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use nix::libc::{
    self, BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_LDX, BPF_MEM, BPF_MSH, BPF_RET, BPF_RSH, BPF_ST, BPF_STX, BPF_SUB, BPF_W, BPF_X, BPF_XOR, sock_filter,
};

/// From here on, gVisor chooses ports for the connections that a workload makes.
pub const FIRST_EPHEMERAL_PORT: u16 = 16000;
/// Of either list, since a filter's jumps are short.
const MAX_LISTED: usize = 64;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// A packet is a request if it has data for a port that is served, or would open a connection to any other.
#[derive(Default)]
pub struct Rules {
    /// Besides those below the ephemeral ones.
    served_ports: BTreeSet<u16>,
    /// Connections that are let through, each by its `Packet::key`, and single segments by that and their number.
    passes: VecDeque<(u32, Option<u32>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Next,
    Six,
    Transport,
    Ports,
    Served,
    Request,
    Other,
}

impl Rules {
    /// False if there is no room for it.
    pub fn serve(&mut self, port: u16) -> bool {
        self.served_ports.len() < MAX_LISTED && self.served_ports.insert(port)
    }

    pub fn let_through(&mut self, packet: &Packet, with_its_connection: bool) {
        self.passes.truncate(MAX_LISTED - 1);
        self.passes.push_front((packet.key(), (!with_its_connection).then_some(packet.sequence)));
    }

    /// It keeps either the requests or all other packets.
    pub fn filter(&self, keeps_requests: bool) -> Vec<sock_filter> {
        use Label::*;
        const ADDRESS: u32 = 0;
        const PROTOCOL: u32 = 1;
        const LEN: u32 = 2;
        const HEADER_LEN: u32 = 3;
        const KEY: u32 = 4;
        const SYN_AND_ACK: u32 = 0x12;
        const SYN: u32 = 2;
        let ip = |offset: i32| (libc::SKF_NET_OFF + offset) as u32;
        let about = |field: i32| (libc::SKF_AD_OFF + field) as u32;
        let step = |code: u32, k: u32| (Next, code, k, Next, Next);
        let jump = |test: u32, k: u32, yes, no| (Next, BPF_JMP | test, k, yes, no);
        let at = |label, (_, code, k, yes, no): (Label, u32, u32, Label, Label)| (label, code, k, yes, no);
        let mut steps = vec![
            step(BPF_LD | BPF_W | BPF_ABS, about(libc::SKF_AD_PKTTYPE)),
            jump(BPF_JEQ, libc::PACKET_HOST.into(), Next, Other),
            step(BPF_LD | BPF_W | BPF_ABS, about(libc::SKF_AD_PROTOCOL)),
            jump(BPF_JEQ, libc::ETH_P_IP as u32, Next, Six),
            // A later fragment has no ports, and is of no use without the first.
            step(BPF_LD | BPF_H | BPF_ABS, ip(6)),
            jump(BPF_JSET, 0x1fff, Other, Next),
            step(BPF_LD | BPF_W | BPF_ABS, ip(12)),
            step(BPF_ST, ADDRESS),
            step(BPF_LDX | BPF_B | BPF_MSH, ip(0)),
            step(BPF_LD | BPF_H | BPF_ABS, ip(2)),
            step(BPF_ALU | BPF_SUB | BPF_X, 0),
            step(BPF_ST, LEN),
            step(BPF_LD | BPF_B | BPF_ABS, ip(9)),
            jump(BPF_JGE, 0, Transport, Transport),
            at(Six, jump(BPF_JEQ, libc::ETH_P_IPV6 as u32, Next, Other)),
            step(BPF_LD | BPF_W | BPF_ABS, ip(20)),
            step(BPF_ST, ADDRESS),
            step(BPF_LDX | BPF_IMM, 40),
            step(BPF_LD | BPF_H | BPF_ABS, ip(4)),
            step(BPF_ST, LEN),
            step(BPF_LD | BPF_B | BPF_ABS, ip(6)),
            at(Transport, step(BPF_ST, PROTOCOL)),
            step(BPF_STX, HEADER_LEN),
            jump(BPF_JEQ, TCP.into(), Ports, Next),
            jump(BPF_JEQ, UDP.into(), Ports, Other),
            at(Ports, step(BPF_LD | BPF_W | BPF_IND, ip(0))),
            step(BPF_LDX | BPF_MEM, ADDRESS),
            step(BPF_ALU | BPF_XOR | BPF_X, 0),
        ];
        steps.extend(
            self.passes.iter().filter(|pass| pass.1.is_none()).map(|(key, _)| jump(BPF_JEQ, *key, Other, Next)),
        );
        steps.extend([
            step(BPF_ST, KEY),
            step(BPF_LDX | BPF_MEM, HEADER_LEN),
            step(BPF_LD | BPF_W | BPF_IND, ip(4)),
            step(BPF_LDX | BPF_MEM, KEY),
            step(BPF_ALU | BPF_XOR | BPF_X, 0),
        ]);
        steps.extend(
            self.passes.iter().filter_map(|(key, sequence)| Some(jump(BPF_JEQ, key ^ (*sequence)?, Other, Next))),
        );
        steps.extend([step(BPF_LDX | BPF_MEM, HEADER_LEN), step(BPF_LD | BPF_H | BPF_IND, ip(2))]);
        steps.extend(self.served_ports.iter().map(|port| jump(BPF_JEQ, (*port).into(), Served, Next)));
        steps.extend([
            jump(BPF_JGE, FIRST_EPHEMERAL_PORT.into(), Next, Served),
            step(BPF_LD | BPF_MEM, PROTOCOL),
            jump(BPF_JEQ, TCP.into(), Next, Other),
            step(BPF_LD | BPF_B | BPF_IND, ip(13)),
            step(BPF_ALU | BPF_AND, SYN_AND_ACK),
            jump(BPF_JEQ, SYN, Request, Other),
            at(Served, step(BPF_LD | BPF_MEM, PROTOCOL)),
            jump(BPF_JEQ, TCP.into(), Next, Request),
            step(BPF_LD | BPF_B | BPF_IND, ip(12)),
            step(BPF_ALU | BPF_AND, 0xf0),
            step(BPF_ALU | BPF_RSH, 2),
            step(BPF_LDX | BPF_MEM, LEN),
            jump(BPF_JEQ | BPF_X, 0, Other, Request),
            at(Request, step(BPF_RET, if keeps_requests { u32::MAX } else { 0 })),
            at(Other, step(BPF_RET, if keeps_requests { 0 } else { u32::MAX })),
        ]);
        let assemble = |(number, (_, code, k, yes, no)): (usize, &(Label, u32, u32, Label, Label))| {
            let distance =
                |label| steps[number + 1..].iter().position(|step| label == Next || step.0 == label).unwrap_or(0);
            sock_filter { code: *code as u16, jt: distance(*yes) as u8, jf: distance(*no) as u8, k: *k }
        };
        steps.iter().enumerate().map(assemble).collect()
    }
}

/// One that a filter has taken for a request.
pub struct Packet<'a> {
    pub source: SocketAddr,
    pub port: u16,
    sequence: u32,
    /// Empty if it opens a connection.
    pub data: &'a [u8],
}

impl<'a> Packet<'a> {
    /// From its IP header on.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (address, protocol, rest): (IpAddr, _, _) = match bytes.first()? >> 4 {
            4 => {
                ((*bytes.get(12..)?.first_chunk::<4>()?).into(), bytes[9], bytes.get(4 * usize::from(bytes[0] & 15)..)?)
            }
            _ => ((*bytes.get(8..)?.first_chunk::<16>()?).into(), bytes[6], bytes.get(40..)?),
        };
        let [a, b, c, d, sequence @ ..] = *rest.first_chunk::<8>()?;
        let is_opening = protocol == TCP && rest.get(13)? & 2 != 0;
        let data = rest.get(if protocol == TCP { 4 * usize::from(rest[12] >> 4) } else { 8 }..)?;
        let (source, port) = (SocketAddr::new(address, u16::from_be_bytes([a, b])), u16::from_be_bytes([c, d]));
        Some(Self { source, port, sequence: u32::from_be_bytes(sequence), data: if is_opening { &[] } else { data } })
    }

    /// As the filter computes it.
    fn key(&self) -> u32 {
        let address = match self.source.ip() {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(address) => address.to_bits() as u32,
        };
        address ^ ((u32::from(self.source.port()) << 16) | u32::from(self.port))
    }
}
