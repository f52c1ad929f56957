//! The decoders against generated input.

use proptest::prelude::*;

use super::*;
use crate::gofer::datagram::decode;
use crate::gofer::urpc::Connection;
use crate::store::tests::seeded;

const LIMITS: Limits = Limits { io_bytes: 4000, ranges: 4, parallel: 8 };
const SIZES: [u64; 2] = [10_000, 20_000];

fn decode_bytes(bytes: &[u8], count: u32, direction: Direction) -> Result<Request> {
    let copy =
        |offset, out: &mut [u8]| bytes.get(offset..offset + out.len()).map(|part| out.copy_from_slice(part)).is_some();
    decode(copy, count, direction, LIMITS, &SIZES)
}

fn requests() -> impl Strategy<Value = (bool, Vec<Submission>)> {
    let ranges = prop::collection::vec((0..9000u64, 1..=1000u64).prop_map(|(start, len)| start..start + len), 1..=4);
    any::<bool>().prop_flat_map(move |reading| {
        let submission = (0..8u32, 0..2usize, 0..if reading { 1u64 << 62 } else { 1 }, ranges.clone());
        let submission =
            submission.prop_map(|(id, client_file, offset, ranges)| Submission { id, client_file, offset, ranges });
        (Just(reading), prop::collection::vec(submission, 0..=8))
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_request_decodes_to_itself_and_an_altered_one_stays_within_the_limits(
        (reading, submissions) in requests(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        extra in 0..3u32,
    ) {
        let direction = if reading { Direction::Read } else { Direction::Write };
        let (count, request) = (submissions.len() as u32, Request { min_completions: 1, finalize: !reading && extra == 1, submissions });
        let mut bytes = encode(&request, direction);
        prop_assert_eq!(decode_bytes(&bytes, count, direction).unwrap(), request);
        prop_assert!(decode_bytes(&bytes[..bytes.len() - 1], count, direction).is_err());

        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        for Submission { id, client_file, offset, ranges } in decode_bytes(&bytes, count + extra / 2, direction).into_iter().flat_map(|r| r.submissions) {
            prop_assert!(id < 8 && offset < 1 << 63 && (1..=4).contains(&ranges.len()) && crate::sys::ranges::total(&ranges) <= 4000);
            prop_assert!(ranges.iter().all(|range| range.start < range.end && range.end <= SIZES[client_file]));
        }
    }

    #[test]
    fn calls_are_found_wherever_the_stream_is_split(paths in prop::collection::vec(".*", 1..4), piece in 1..40usize, garbage in ".{0,20}") {
        let (mut client, server) = UnixStream::pair().unwrap();
        let text: String = paths.iter().map(|path| json!({"method": "M", "arg": {"path": path}}).to_string()).collect();
        let sender = std::thread::spawn(move || format!("{text}]{garbage}").as_bytes().chunks(piece).try_for_each(|part| client.write_all(part)));
        let mut connection = Connection::new(&server);
        for path in paths {
            let call = connection.receive().unwrap().unwrap();
            prop_assert_eq!(serde_json::from_str::<Value>(call.arg.get()).unwrap(), json!({"path": path}));
        }
        prop_assert!(connection.receive().is_err());
        sender.join().unwrap().unwrap();
    }
}
